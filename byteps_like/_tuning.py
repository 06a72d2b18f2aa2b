"""Piece sizes and windows: what follows from a job's plan and its links' speeds."""

from byteps_like import _native
from byteps_like._messages import Plan
from byteps_like._settings import Settings

# Large enough to hide the cost of a message, and small enough to stay in the cache between the
# copy and the sum.
_ONE_HOST_PIECE = 128 << 10
# On a network the first result can leave only when its piece is in from everyone, so a stripe of
# d pieces takes about 1/d longer than it must, at any speed. Fast links trade some of that for
# fewer messages. If their nominal speed is a lie, that is all they lose.
_NETWORK_PIECES = (64 << 10, 256 << 10)
_DEPTH, _FAST_DEPTH, _FAST_LINK = 64, 16, 20e9
_SMALLEST_SLOW_PIECE = 4 << 10
_LEAST_WINDOW_PIECES = 8
_MOST_WINDOW = 64 << 20
_FIRST_WINDOW_SECONDS = 0.0005


def largest_network_piece(settings: Settings) -> int:
    return settings.piece_bytes or _NETWORK_PIECES[1]


def placement(plan: Plan, settings: Settings) -> _native.Placement:
    least, most = _piece_range(plan, settings)
    speed = _node_speed(plan)

    def piece_for(link: float) -> int:
        """A slow link gets pieces that take it no longer than the others' take them."""
        if settings.piece_bytes or link >= speed:
            return least
        return max(int(least * link / speed), _SMALLEST_SLOW_PIECE)

    shares = [
        (shard, weight, piece_for(plan.speeds[shard])) for shard, weight in enumerate(plan.weights)
    ]
    return _native.Placement(shares, most, _FAST_DEPTH if speed >= _FAST_LINK else _DEPTH)


def layout(plan: Plan, settings: Settings) -> _native.Layout:
    piece, _ = _piece_range(plan, settings)
    least = (settings.credit or _LEAST_WINDOW_PIECES) * piece
    most = least if settings.credit else max(least, _MOST_WINDOW)
    first = min(max(int(_node_speed(plan) / 8 * _FIRST_WINDOW_SECONDS), least), most)
    siblings = max(map(len, plan.nodes))  # they share their node's link
    window = (least // siblings, first // siblings, most // siblings)
    return _native.Layout(plan.nodes, placement(plan, settings), window)


def _piece_range(plan: Plan, settings: Settings) -> tuple[int, int]:
    fixed = settings.piece_bytes or (_ONE_HOST_PIECE if len(set(plan.hosts)) == 1 else None)
    return (fixed, fixed) if fixed else _NETWORK_PIECES


def _node_speed(plan: Plan) -> float:
    """That of the slowest node, which sets the pace; 0 if nobody knows."""
    return min(plan.speeds[node[0]] for node in plan.nodes)
