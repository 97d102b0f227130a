"""A ledger in PostgreSQL: moving there, its key, and a connection that breaks."""

import contextlib
import json
import socket
import socketserver
import subprocess
import threading
from urllib.parse import urlsplit

import pytest
from folder import MODEL, PRICED, SCRIPTED, SMALL, Folder, chat, complete, eventually, ok, refusal, respond


def test_a_move_keeps_the_chain_the_keys_and_the_responses(pavio, serve, new_database, tmp_path):
    local, url = Folder(pavio, tmp_path / "data"), new_database()
    shared, key = Folder(pavio, local.path, "--ledger", url), local.key("--budget", 500)
    flags, unlogged = (
        (*SCRIPTED, *SMALL, *PRICED, "--log-content", "full"),
        local.key("--log-content", "none"),
    )
    with serve(*flags, data_dir=local.path, api_key=key.secret) as server:
        stored = ok(respond(server, input="Olá, ação \u0000 🕯", user="bia"))
        ok(chat(server, user="ana"))
        encrypted = ok(respond(server, unlogged))
        for _ in range(450):
            server.http.get("/v1/models")
        receipt = local.run("audit", "erase", "--subject", "ana").stdout
        assert "stop it first" in shared.run("audit", "move", status=1).stderr
    (checkpoints := tmp_path / "checkpoints").write_text(receipt + local.run("audit", "checkpoint").stdout)
    views = [("audit", "list", "--json", "--last", 1000), ("keys", "list", "--json"), ("usage", "--json")]
    before = [local.run(*view).stdout for view in views]

    taken = Folder(pavio, local.path, "--ledger", new_database())
    taken.key()
    assert "holds another ledger" in taken.run("audit", "move", status=1).stderr
    said = shared.run("audit", "move").stderr
    assert f"moved {len(before[0].splitlines())} records" in said and urlsplit(url).password not in said
    assert [shared.run(*view).stdout for view in views] == before
    assert not list((local.path / "ledger").glob("ledger.db*"))
    assert "was moved to postgres://127.0.0.1" in local.run("keys", "create", "late", status=1).stderr

    with serve(*flags, "--ledger", url, data_dir=local.path, api_key=key.secret) as server:
        assert ok(server.http.get(f"/v1/responses/{stored['id']}")) == stored
        ok(respond(server, previous_response_id=stored["id"]))
        assert ok(server.http.get(f"/v1/responses/{encrypted['id']}", headers=unlogged.headers)) == encrypted
        assert refusal(server.http.get("/v1/responses/resp_a%00b")) == (400, "invalid_value")
    verdict = shared.json("audit", "verify", "--json", "--checkpoint", checkpoints)
    assert (verdict["ok"], verdict["erased"]) == (True, 1)


def test_a_move_deletes_the_file_that_a_link_leads_to(pavio, new_database, tmp_path):
    local = Folder(pavio, tmp_path / "data")
    local.key()
    link = local.path / "ledger/ledger.db"
    link.symlink_to(link.rename(tmp_path / "elsewhere.db"))
    local.run("audit", "move", "--ledger", new_database())
    assert not link.is_symlink() and not list(tmp_path.glob("elsewhere.db*"))


def test_a_damaged_ledger_is_not_moved(pavio, new_database, tmp_path):
    local = Folder(pavio, tmp_path / "data")
    local.key()
    local.sql("UPDATE records SET key_name = 'someone'")
    refused = local.run("audit", "move", "--ledger", new_database(), status=1)
    assert "record 1 was changed" in refused.stderr and len(local.lines("keys", "list", "--json")) == 1


def test_every_replica_needs_the_first_ones_signing_key(pavio, check, new_database, tmp_path):
    url = new_database()
    first, second = (Folder(pavio, tmp_path / name, "--ledger", url) for name in ("first", "second"))
    assert "there is no ledger in postgres://" in first.run("audit", "list", status=1).stderr
    first.key()
    second.key()
    assert "copy it from the machine" in check(MODEL, "--ledger", url, "--port", 0, command="serve").stderr
    (other := tmp_path / "other.key").write_bytes(bytes(32))
    assert (
        "not this ledger's signing key"
        in second.run("audit", "checkpoint", "--signing-key", other, status=1).stderr
    )
    signed = second.json("audit", "checkpoint", "--signing-key", first.path / "ledger/signing.key")
    assert signed["public_key"] == first.json("audit", "checkpoint")["public_key"]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("mysql://u:hunter2@127.0.0.1/db", "should look like"),
        ("postgres://u:hunter2/@127.0.0.1/db", "should look like"),
        ("postgres://u:p@ss/hunter2@127.0.0.1/db", "should look like"),
        (
            "postgres://pavio:x@{address}/postgres?sslpassword=hunter2",
            "`sslpassword` in the URL is not supported",
        ),
        ("postgres://pavio@{address}/postgres?password=a&hunter2", "a setting in the URL is not"),
        ("postgres://pavio:hunter2@{address}/postgres", "password authentication failed"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(pavio, new_database, tmp_path, url, cause):
    url = url.format(address=new_database().split("@")[1].split("/")[0])
    said = Folder(pavio, tmp_path / "data", "--ledger", url).run("keys", "list", status=1).stderr
    assert cause in said and "hunter2" not in said


def test_an_auditor_who_can_only_read_verifies(pavio, new_database, tmp_path):
    url = new_database()
    owner, role = Folder(pavio, tmp_path / "owner", "--ledger", url), url.rpartition("/")[2]
    owner.key()
    (checkpoint := tmp_path / "checkpoint").write_text(owner.run("audit", "checkpoint").stdout)
    grant = f"CREATE ROLE {role} LOGIN PASSWORD 'x'; GRANT SELECT ON ALL TABLES IN SCHEMA public TO {role}"
    subprocess.run(["psql", url, "-qc", grant], check=True)
    # Their folder has a ledger of its own, and so another key.
    Folder(pavio, tmp_path / "auditor").key()
    auditor = Folder(pavio, tmp_path / "auditor", "--ledger", f"postgres://{role}:x@{url.split('@')[1]}")
    assert auditor.json("audit", "verify", "--json", "--checkpoint", checkpoint)["records"] == 1


def test_a_database_that_cannot_hold_all_text_is_refused(pavio, new_database, tmp_path):
    url = new_database("ENCODING 'LATIN1' TEMPLATE template0")
    assert (
        "holds text as LATIN1"
        in Folder(pavio, tmp_path / "data", "--ledger", url).run("keys", "create", "k", status=1).stderr
    )


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to the database. Once `marker` has gone by, it cuts one at its next commit,
    which the database either gets or not."""

    daemon_threads = True
    marker = None
    delivers = False

    def finish_request(self, client, _):
        with socket.create_connection(self.database) as database, contextlib.suppress(OSError):
            is_marked, is_cut = False, threading.Event()

            def answer():
                with contextlib.suppress(OSError):
                    while (data := database.recv(65536)) and not is_cut.is_set():
                        client.sendall(data)

            (answering := threading.Thread(target=answer, daemon=True)).start()
            while data := client.recv(65536):
                is_marked |= bool(self.marker) and self.marker in data
                if is_marked and b"COMMIT" in data:
                    self.marker = None
                    is_cut.set()
                    if self.delivers:
                        database.sendall(data)
                        answering.join()
                    break
                database.sendall(data)
            database.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(("delivers", "outcome"), [(True, "completed"), (False, "failed")])
def test_a_commit_whose_answer_is_lost_is_billed_once(
    pavio, serve, new_database, tmp_path, delivers, outcome
):
    url = new_database()
    folder = Folder(pavio, tmp_path / "data", "--ledger", url)
    key, port = folder.key("--budget", 100), urlsplit(url).port
    with Relay(("127.0.0.1", 0), None) as relay:
        relay.database, relay.delivers = ("127.0.0.1", port), delivers
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        relayed = url.replace(f":{port}/", f":{relay.server_address[1]}/")
        with serve(
            *SCRIPTED, *SMALL, *PRICED, "--ledger", relayed, data_dir=folder.path, api_key=key.secret
        ) as server:
            # Only a request's last write says this.
            relay.marker = b'"outcome":"completed"'
            assert refusal(complete(server, user="quokka")) == (503, "ledger_unavailable")
            eventually(lambda: server.http.get("/health").status_code == 200)
            assert 'route="POST /v1/completions",outcome="failed"} 1' in server.http.get("/metrics").text
            ok(complete(server))
        relay.shutdown()
    assert [record["outcome"] for record in folder.records("--subject", "quokka")] == [outcome]
    assert folder.spent(key) == 2 * (3 + 2 * 2) and folder.json("audit", "verify", "--json")["ok"]


def test_a_server_outlives_the_loss_of_all_its_connections(pavio, serve, new_database, tmp_path):
    url = new_database()
    folder = Folder(pavio, tmp_path / "data", "--ledger", url)
    with serve(
        *SCRIPTED, *SMALL, "--ledger", url, data_dir=folder.path, api_key=folder.key().secret
    ) as server:
        others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        ended = subprocess.check_output(
            ["psql", url, "-Atc", f"SELECT count(pg_terminate_backend(pid)) {others}"]
        )
        assert json.loads(ended) > 0
        reply = eventually(lambda: (it := complete(server)).status_code == 200 and it.json())
        assert urlsplit(url).password not in server.stderr()
    assert folder.record(reply["id"])["outcome"] == "completed"


@pytest.mark.parametrize(
    ("settings", "variables", "said"),
    [
        # The test's database has no TLS, so each demand for it that is honoured ends in this.
        ("ssl=true", {}, "does not support TLS"),
        ("requiressl=1", {}, "does not support TLS"),
        ("sslrootcert=system", {}, "does not support TLS"),
        ("sslrootcert=authority.pem", {}, "does not support TLS"),
        ("", {"PGREQUIRESSL": "1"}, "does not support TLS"),
        ("", {"PGSSLMODE": "required"}, "PGSSLMODE takes disable"),
        ("", {"PGSSLROOTCERT": "system"}, "give sslmode=verify-full"),
        ("ssl=true&sslmode=prefer", {}, "asks for more than sslmode"),
        ("channel_binding=require", {}, "`channel_binding` in the URL cannot be required"),
        ("", {"PGCHANNELBINDING": "require"}, "PGCHANNELBINDING cannot be required"),
        ("sslMode=require", {}, "`sslMode` in the URL is not supported"),
        ("target_session_attrs=read-write", {}, "`target_session_attrs` in the URL is not supported"),
        ("channel_binding=prefer&connect_timeout=20&application_name=a%20b", {}, "there is no ledger"),
        ("sslmode=disable", {"PGSSLMODE": "require"}, "there is no ledger"),
    ],
)
def test_a_setting_is_honoured_or_refused(check, new_database, settings, variables, said):
    url = f"{new_database().rpartition('/')[0]}/postgres?{settings}"
    assert said in check("list", "--ledger", url, command="keys", env=variables).stderr


def test_a_database_that_is_not_on_loopback_must_have_tls_unless_the_url_waives_it(check, new_database):
    # Linux leads this address to the test's own database, and it is no loopback address.
    url = f"{new_database().rpartition('/')[0]}/postgres".replace("127.0.0.1", "0.0.0.0")
    said = check("list", "--ledger", url, command="keys").stderr
    assert "does not support TLS" in said and "sslmode=prefer" in said
    assert "there is no ledger" in check("list", "--ledger", f"{url}?sslmode=prefer", command="keys").stderr


def test_a_database_that_never_answers_is_given_up_on(check):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgres://u@127.0.0.1:{silent.getsockname()[1]}/db?connect_timeout=1"
        assert "no answer in 1s" in check("list", "--ledger", url, command="keys").stderr


@contextlib.contextmanager
def locked(url, table):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["psql", url, "-qAt", "--set=ON_ERROR_STOP=1"], **pipes) as holder:
        print(f"BEGIN; LOCK TABLE {table}; SELECT 1;", file=holder.stdin, flush=True)
        assert holder.stdout.readline() == "1\n"
        yield


def test_locked_tables_fail_requests_and_commands_and_the_server_recovers(
    pavio, serve, new_database, tmp_path
):
    url = new_database()
    folder = Folder(pavio, tmp_path / "data", "--ledger", url)
    with serve(
        *SCRIPTED, *SMALL, "--ledger", url, data_dir=folder.path, api_key=folder.key().secret
    ) as server:
        with locked(url, "usage"):
            assert "it is locked" in complete(server).json()["error"]["message"]
        eventually(lambda: complete(server).status_code == 200)
        with locked(url, "keys"):
            assert "it does not answer" in complete(server).json()["error"]["message"]
            assert "lock timeout" in folder.run("keys", "list", status=1).stderr
        eventually(lambda: complete(server).status_code == 200)
    assert folder.json("audit", "verify", "--json")["ok"]
