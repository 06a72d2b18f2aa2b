"""The ways in which a file goes bad. Each takes its path and a NumPy generator."""


def _cut(path, random):
    path.write_bytes(path.read_bytes()[: random.integers(1, path.stat().st_size - 1)])


def _flip(path, random):
    data = bytearray(path.read_bytes())
    data[random.integers(len(data))] ^= 1 << random.integers(8)
    path.write_bytes(data)


def _zero(path, _):
    data = path.read_bytes()
    start = len(data) // 2
    path.write_bytes((data[:start] + bytes(4096) + data[start + 4096 :])[: len(data)])


DAMAGES = {
    "cut": _cut,
    "emptied": lambda path, _: path.write_bytes(b""),
    "flipped": _flip,
    "zeroed": _zero,
    "missing": lambda path, _: path.unlink(),
}


def contents_of(folder):
    return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}
