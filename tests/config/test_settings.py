import pytest

from byteps_like import SettingsError
from byteps_like._config.environment import read_settings
from byteps_like._config.other_variables import WITHOUT_EFFECT
from byteps_like._config.settings import VARIABLES
from byteps_like._network.interfaces import nominal_speed
from support.processes import ROOT, python


@pytest.mark.parametrize(
    ("name", "text", "field", "value"),
    [
        ("BYTEPS_PARTITION_BYTES", "4096000", "piece_bytes", 4096000),
        ("BYTEPS_PARTITION_BYTES", " 4 MiB\r", "piece_bytes", 4 << 20),
        ("BYTEPS_PARTITION_BYTES", "1.5k", "piece_bytes", 1536),
        ("BYTEPS_PARTITION_BYTES", "", "piece_bytes", None),
        ("BYTEPS_TIMEOUT", "5min", "timeout", 300),
        ("BYTEPS_TIMEOUT", "2.5", "timeout", 2.5),
        ("BYTEPS_FORCE_DISTRIBUTED", "OFF", "force_distributed", False),
        ("BYTEPS_TRANSPORT", "UCX", "transport", "ucx"),
    ],
)
def test_peoples_spellings_are_understood(name, text, field, value):
    assert getattr(read_settings({name: text}), field) == value


def test_all_bad_values_are_reported_together():
    bad = {
        "BYTEPS_PARTITION_BYTES": "4,096",
        "BYTEPS_TIMEOUT": "nan",
        "BYTEPS_LOCAL_SIZE": "-1",
        "DMLC_PS_ROOT_URI": "tcp://a:1",
        "DMLC_PS_ROOT_PORT": "70000",
    }
    with pytest.raises(SettingsError) as error:
        read_settings(bad)
    for name, text in bad.items():
        assert f"{name} is {text!r}, but must be" in str(error.value)


def test_an_index_must_lie_within_its_count():
    with pytest.raises(
        SettingsError, match=r"RANK is 2, but must be below BYTEPS_LOCAL_SIZE \(2\)"
    ):
        read_settings({"BYTEPS_LOCAL_SIZE": "2", "BYTEPS_LOCAL_RANK": "2"})


def test_a_misspelt_name_gets_a_suggestion(sandbox):
    names = ["BYTEPS_TIMOUT", "byteps_transport", "BYTEPS_UCX_LIBARY", "BYTEPS_ZEBRA"]
    accepted = ["BYTEPS_NUMA_ON", "BYTEPS_RDMA_RX_DEPTH", "DMLC_ENABLE_UCX"]
    script = python("import byteps_like; byteps_like.init()")
    assert sandbox.start(script, dict.fromkeys(names + accepted, "x")).expect(0).splitlines() == [
        "byteps_like: 'BYTEPS_TIMOUT' is not a setting; did you mean BYTEPS_TIMEOUT?",
        "byteps_like: 'BYTEPS_UCX_LIBARY' is not a setting; did you mean BYTEPS_UCX_LIBRARY?",
        "byteps_like: 'BYTEPS_ZEBRA' is not a setting; `bpslaunch --help` lists them",
        "byteps_like: 'byteps_transport' is not a setting; did you mean BYTEPS_TRANSPORT?",
    ]


def settings_table():
    """The first table of docs/settings.md."""
    rows = ["| Variable | Default | Meaning |", "|---|---|---|"]
    for variable in VARIABLES.values():
        meaning = variable.meaning + (" Job-wide." if variable.agreed else "")
        rows.append(f"| `{variable.name}` | {variable.default} | {meaning} |")
    return "\n".join(rows)


def without_effect_table():
    """The second table of docs/settings.md."""
    rows = ["| Variables | Why |", "|---|---|"]
    for names, reason in WITHOUT_EFFECT:
        rows.append(f"| {', '.join(f'`{name}`' for name in names.split())} | {reason} |")
    return "\n".join(rows)


def test_the_reference_page_is_current():
    page = (ROOT / "docs/settings.md").read_text()
    assert settings_table() in page
    assert without_effect_table() in page


@pytest.mark.parametrize(
    "text", ["25Gbit", "25 Gbit/s", "25gbps", "25G", "25GbE", "25Gb/s", "25000"]
)
def test_a_link_speed_as_people_write_it(text):
    assert read_settings({"BYTEPS_LINK_SPEED": text}).link_speed == 25e9


@pytest.mark.parametrize("text", ["3GB/s", "25000000000", "fast", "1.2.3G"])
def test_a_doubtful_link_speed_is_refused(text):
    with pytest.raises(SettingsError, match="a speed in bits"):
        read_settings({"BYTEPS_LINK_SPEED": text})


@pytest.mark.parametrize(
    ("physical_part", "reported", "speed"),
    [
        ("device", "25000", 25e9),
        ("lower_eth1/device", "50000", 50e9),
        ("device", "-1", 0),
        ("", "10000", 0),
    ],
)
def test_only_a_physical_interface_is_believed(tmp_path, physical_part, reported, speed):
    (tmp_path / "net0" / physical_part).mkdir(parents=True)
    (tmp_path / "net0/speed").write_text(reported + "\n")
    assert nominal_speed("net0", tmp_path) == speed
