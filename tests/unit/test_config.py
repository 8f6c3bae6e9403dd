import pytest

from broker import config
from broker.executors import registry

CLUSTER = '[clusters.alpha]\nscheduler = "slurm"\nhost = "login"\n'


def load(tmp_path, text):
    (tmp_path / "broker.toml").write_bytes(text.encode())
    registry.check_settings(settings := config.load(tmp_path / "broker.toml"))
    return settings


def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path):
    typed = "\ufeff" + CLUSTER.replace("slurm", "Slurm").replace("\n", "\r\n")

    assert load(tmp_path, typed) == load(tmp_path, CLUSTER)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (CLUSTER + "port = 'ssh'", r"clusters\.alpha\.port"),
        (CLUSTER + "pol_interval = 3", r"clusters\.alpha: .*pol_interval"),
        (CLUSTER.replace("slurm", "lsf"), r"clusters\.alpha\.scheduler: .*use one of .*pbs, sge, slurm"),
        (CLUSTER + "lables = {a = 'b'}", r"clusters\.alpha: .*lables"),
        (CLUSTER + "sge = {gpus_per = 'rack'}", r"clusters\.alpha\.sge\.gpus_per"),
        (CLUSTER + "sections = {sge = {}}", r"clusters\.alpha: .*sections"),
        (CLUSTER.replace("alpha", '"a.b"'), r"clusters\.a\.b"),
        (CLUSTER + "[tenants.x]\namqp_users = ['x']\nclusters = ['beta']", r"tenants\.x\.clusters"),
        ("amqp_url = 'localhost'", "amqp_url"),
        ("namespace = ", "line 1|end of document"),
    ],
)
def test_an_error_names_the_key(tmp_path, text, key):
    with pytest.raises(config.ConfigError, match=key):
        load(tmp_path, text)


def test_a_database_url_may_list_several_servers():
    url = "postgresql://u:p@db1:5432,db2:5433/x"

    assert config.parse({"database_url": url}).database_url == url
    with pytest.raises(config.ConfigError, match="database_url"):
        config.parse({"database_url": url.replace("5433", "port")})


def test_the_environment_overrides_the_urls(tmp_path, monkeypatch):
    monkeypatch.setenv("HPC_BROKER_AMQP_URL", "amqp://elsewhere/\n")

    assert load(tmp_path, "amqp_url = 'amqp://here/'").amqp_url == "amqp://elsewhere/"


@pytest.mark.parametrize("key, scheme", [("amqp_url", "amqp"), ("database_url", "postgresql")])
@pytest.mark.parametrize("password", ["hun/ter2", "hun?ter2", "hun#ter2", "hun@ter2", "12/ter2", "[hunter2"])
def test_a_password_that_a_parser_would_split_is_refused_unseen(key, scheme, password):
    with pytest.raises(config.ConfigError, match=f"{key}: .* percent-encoded") as raised:
        config.parse({key: f"{scheme}://user:{password}@host/name"})
    assert "ter2" not in str(raised.value)


def test_two_tenants_on_one_login_are_an_error_unless_they_trust_each_other():
    def parse(second="alpha", **settings):
        clusters = {name: {"scheduler": "slurm", "host": host, **settings} for name, host in hosts.items()}
        tenants = {
            "a": {"amqp_users": [], "clusters": ["alpha"]},
            "b": {"amqp_users": [], "clusters": [second]},
        }
        return config.parse({"clusters": clusters, "tenants": tenants})

    hosts = {"alpha": "login.example.org", "again": "LOGIN.example.org"}
    for second in hosts:
        with pytest.raises(config.ConfigError, match="would share one login"):
            parse(second)
    assert len(parse(tenants_trust_each_other=True).sites()) == 1
