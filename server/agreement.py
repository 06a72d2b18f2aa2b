"""The settings that all processes of a job must have alike."""

from byteps_like._config.environment import read_settings
from byteps_like._config.settings import VARIABLES, Settings
from byteps_like._control.messages import Register
from byteps_like._version import __version__
from byteps_like.errors import SettingsError

# By variable: the process's value, the job's, and who has that.
Expected = dict[str, tuple[object, object, str]]


class Agreement:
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

    def check(self, settings: Settings, expected: Expected) -> None:
        expected["BYTEPS_MIN_WORKERS"] = (
            settings.min_workers or "unset",
            self._settings.min_workers or "unset",
            "the scheduler",
        )
        for name in settings.agreed().keys() & self._agreed.keys():
            (text, holder), parse = self._agreed[name], VARIABLES[name].parse
            expected[name] = (parse(settings.given[name]), parse(text), holder)
        conflicts = [
            f"{name} is {own} here, but {theirs} for {holder}"
            for name, (own, theirs, holder) in sorted(expected.items())
            if own != theirs
        ]
        if conflicts:
            raise SettingsError("; ".join(conflicts))

    def adopt(self, settings: Settings, holder: str) -> None:
        for name, text in settings.agreed().items():
            self._agreed.setdefault(name, (text, holder))
