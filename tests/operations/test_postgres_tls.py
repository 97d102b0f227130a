"""A ledger in a PostgreSQL that takes only TLS, with a certificate on both sides."""

import os
import subprocess
from pathlib import Path

import pytest
from certificates import issue
from folder import SCRIPTED, SMALL, Folder, chat, eventually, ok

WITH_POSTGRES = Path(__file__).parents[2] / "scripts/with-postgres"


def sql(url, *commands):
    flags = [f"--command={command}" for command in commands]
    return subprocess.run(["psql", url, "-qAt", *flags], capture_output=True, text=True).stdout.strip()


@pytest.fixture
def secured(tmp_path):
    """The URL of its database, by the address and without settings. The certificates are in `tmp_path`."""
    for name in ("server", "client", "stranger"):
        for suffix, text in zip(("crt", "key"), issue(), strict=True):
            (tmp_path / f"{name}.{suffix}").write_text(text)
    command = [WITH_POSTGRES, "sh", "-c", "echo $PAVIO_TEST_POSTGRES; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as postgres:
        url = postgres.stdout.readline().strip() + "/postgres"
        data = Path(sql(url, "SHOW data_directory"))
        for name in ("server.crt", "server.key", "client.crt"):
            (data / name).write_text((tmp_path / name).read_text())
            (data / name).chmod(0o600)
            os.chown(data / name, data.stat().st_uid, -1)
        (data / "pg_hba.conf").write_text("hostssl all all all scram-sha-256 clientcert=verify-ca\n")
        settings = ("ALTER SYSTEM SET ssl = on", "ALTER SYSTEM SET ssl_ca_file = 'client.crt'")
        sql(url, *settings, "SELECT pg_reload_conf()")
        eventually(lambda: not sql(url, "SELECT 1"))
        yield url


def test_a_server_works_over_tls_and_trusts_only_the_named_authority(secured, serve, pavio, tmp_path):
    def ledger(host="localhost", authority="server", client="client"):
        files = f"sslcert={tmp_path}/{client}.crt&sslkey={tmp_path}/{client}.key"
        url = secured.replace("127.0.0.1", host)
        return ("--ledger", f"{url}?sslmode=verify-full&sslrootcert={tmp_path}/{authority}.crt&{files}")

    folder = Folder(pavio, tmp_path / "data", *ledger())
    with serve(*SCRIPTED, *SMALL, *ledger(), data_dir=folder.path, api_key=folder.key().secret) as server:
        ok(chat(server, user="ana"))
        assert folder.json("audit", "erase", "--subject", "ana")["complete"]
    assert folder.json("audit", "verify", "--json")["ok"]
    for wrong, said in (
        (ledger(host="127.0.0.1"), "not valid for name"),
        (ledger(authority="stranger"), "invalid peer certificate"),
        (ledger(client="stranger"), "alert"),
        (("--ledger", f"{secured}?sslmode=disable"), "no encryption"),
        (("--ledger", secured.replace("127.0.0.1", "0.0.0.0")), "add sslrootcert=FILE"),
        (("--ledger", secured.replace("127.0.0.1", "0.0.0.0") + "?ssl=true"), "add sslrootcert=FILE"),
    ):
        assert said in Folder(pavio, folder.path, *wrong).run("keys", "list", status=1).stderr
