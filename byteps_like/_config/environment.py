"""Reads the settings from an environment, and checks that they fit together."""

import os
from collections.abc import Mapping

from byteps_like._config.settings import FIELD_NAMES, MAX_PROCESSES, VARIABLES, Settings
from byteps_like.errors import SettingsError


def read_settings(environment: Mapping[str, str] = os.environ) -> Settings:
    """Parses the environment. One SettingsError reports everything that is wrong with it."""
    given = {name: text for name in VARIABLES if (text := environment.get(name, "").strip())}
    values, problems = {}, []
    for name, text in given.items():
        try:
            values[FIELD_NAMES[name]] = VARIABLES[name].parse(text)
        except ValueError as expected:
            problems.append(f"{name} is {text!r}, but must be {expected}")
    settings = Settings(**values, given=given)
    problems += _missing(settings) + ([] if problems else _contradictions(settings))
    if problems:
        raise SettingsError("; ".join(problems))
    implied = _implied_by_horovods(settings)
    return settings if implied.keys() <= given.keys() else read_settings(implied | given)


def _implied_by_horovods(settings: Settings) -> dict[str, str]:
    implied = {
        f"BYTEPS_{name}": settings.given[f"HOROVOD_{name}"]
        for name in ("START_TIMEOUT", "ELASTIC_TIMEOUT")
        if f"HOROVOD_{name}" in settings.given
    }
    if settings.horovod_ignores_stalls:
        return implied | {"BYTEPS_STALL_TIME": "8760h"}
    if settings.horovod_stall_time is not None:
        implied["BYTEPS_STALL_TIME"] = settings.given["HOROVOD_STALL_CHECK_TIME_SECONDS"]
    if settings.horovod_timeout >= (settings.horovod_stall_time or settings.stall_time):
        implied["BYTEPS_TIMEOUT"] = str(settings.horovod_timeout)
    return implied


def _missing(settings: Settings) -> list[str]:
    is_worker = settings.role in (None, "worker")
    needed = _needed_by_machines(settings, is_worker)
    if settings.stated_size is not None or "BYTEPS_RANK" in settings.given:
        needed = ["BYTEPS_SIZE", "BYTEPS_RANK"] if is_worker else []
        if settings.distributed or settings.servers or not is_worker:
            needed += ["DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT"]
    missing = [name for name in needed if name not in settings.given]
    if not missing:
        return []
    problem = f"a {settings.role or 'worker'} needs {', '.join(missing)} to be set"
    if settings.is_elastic and "DMLC_PS_ROOT_URI" in missing:
        problem += "; start an elastic job with `bpslaunch --min-np`, or unset BYTEPS_MIN_WORKERS"
    return [problem]


def _needed_by_machines(settings: Settings, is_worker: bool) -> list[str]:
    counted = "DMLC_NUM_WORKER" in settings.given
    needed = []
    if not is_worker or "DMLC_WORKER_ID" in settings.given or settings.role is not None:
        needed += ["DMLC_NUM_WORKER"]
    if settings.distributed or (needed and not counted):
        needed += ["DMLC_NUM_SERVER", "DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT"]
    if is_worker and (settings.machines > 1 or (needed and not counted)):
        needed += ["DMLC_WORKER_ID"]
    return needed


def _contradictions(settings: Settings) -> list[str]:
    problems = []
    if (settings.min_workers or 0) > (settings.max_workers or MAX_PROCESSES):
        problems.append("BYTEPS_MIN_WORKERS must not be above BYTEPS_MAX_WORKERS")
    if settings.role in (None, "worker") and not settings.is_elastic:
        bounds = [
            (settings.worker_id, "DMLC_WORKER_ID", settings.machines, "DMLC_NUM_WORKER"),
            (settings.local_rank, "BYTEPS_LOCAL_RANK", settings.local_size, "BYTEPS_LOCAL_SIZE"),
        ]
        if settings.stated_size is not None:
            bounds = [(settings.rank, "BYTEPS_RANK", settings.size, "BYTEPS_SIZE")]
        for index, index_name, count, count_name in bounds:
            if index >= count:
                problems.append(
                    f"{index_name} is {index}, but must be below {count_name} ({count})"
                )
    if settings.trace and settings.first_traced_step > settings.last_traced_step:
        problems.append(
            f"BYTEPS_TRACE_END_STEP is {settings.last_traced_step}, but must be at least "
            f"BYTEPS_TRACE_START_STEP ({settings.first_traced_step})"
        )
    if settings.trace and settings.timeline_file:
        problems.append("BYTEPS_TRACE_ON and HOROVOD_TIMELINE both ask for a timeline; unset one")
    if settings.size > MAX_PROCESSES:
        problems.append(f"DMLC_NUM_WORKER x BYTEPS_LOCAL_SIZE must be at most {MAX_PROCESSES}")
    return problems
