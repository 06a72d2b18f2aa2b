"""The settings that all processes of a job must have alike."""

from byteps_like._config.environment import read_settings
from byteps_like._config.settings import FIELD_NAMES, VARIABLES, Settings
from byteps_like._control.messages import Register
from byteps_like._version import __version__
from byteps_like.errors import SettingsError


class Agreement:
    """Keeps the value of each job-wide setting, and which process gave it first."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._agreed = {name: (text, "the scheduler") for name, text in settings.agreed().items()}

    def texts(self) -> dict[str, str]:
        return {name: text for name, (text, _) in self._agreed.items()}

    def read(self, register: Register) -> Settings:
        if register.version != __version__:
            raise SettingsError(
                f"this process has byteps_like {register.version}, but the job has {__version__}"
            )
        return read_settings(register.settings)

    def check(self, settings: Settings, expected: dict[str, tuple[Settings, str]]) -> None:
        """`expected` names more variables to compare, each with whose settings it must match."""
        expected = expected | {"BYTEPS_MIN_WORKERS": (self._settings, "the scheduler")}
        values = {
            name: (_shown(settings, name), _shown(theirs, name), holder)
            for name, (theirs, holder) in expected.items()
        }
        for name in settings.agreed().keys() & self._agreed.keys():
            (text, holder), parse = self._agreed[name], VARIABLES[name].parse
            values[name] = (parse(settings.given[name]), parse(text), holder)
        conflicts = [
            f"{name} is {own} here, but {theirs} for {holder}"
            for name, (own, theirs, holder) in sorted(values.items())
            if own != theirs
        ]
        if conflicts:
            raise SettingsError("; ".join(conflicts))

    def adopt(self, settings: Settings, holder: str) -> None:
        for name, text in settings.agreed().items():
            self._agreed.setdefault(name, (text, holder))


def _shown(settings: Settings, variable: str) -> object:
    value = getattr(settings, FIELD_NAMES[variable])
    return "unset" if value is None else value
