import json
import subprocess
from functools import partial
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
from scripted_model import calls, in_order, last_text, says


def test_a_flag_beats_its_variable_which_beats_the_file(agent):
    agent.write("pavio.toml", '\ufeff[agent]\r\nmodel = "file"\r\njson = true\r\n')
    agent.env["PAVIO_CONFIG"] = "pavio.toml"
    assert '"model":"file"' in agent("run", "Go").stdout
    assert agent("run", "Go", env={"PAVIO_JSON": "0"}).stdout == "Go\n"
    assert agent.record("run", "Go", env={"PAVIO_MODEL": ""})["model"] == "file"
    assert agent.record("run", "Go", env={"PAVIO_MODEL": "env"})["model"] == "env"
    assert agent.record("run", "Go", "--model", "flag", env={"PAVIO_MODEL": "env"})["model"] == "flag"


def test_the_nearest_table_wins_and_values_are_exact(agent):
    config = 'model = "top"\n[agent]\nmax-cost = 0.10\nmodel = "a"\n[agent.price]\n"Q-3.5" = "0.1,0.3"\n'
    agent.write("pavio.toml", config + '[agent.run]\nmodel = "Q-3.5"\n')
    record = agent.record("run", "Go", "--config", "pavio.toml")
    assert (record["model"], record["cost"]) == ("Q-3.5", "0.000013")


def test_paths_start_from_the_files_folder(agent, model):
    agent.write("project/docs/a.txt", "found")
    config = agent.write("project/settings.toml", '[agent]\nroot = "docs"\ntools = ["read_file"]\n')
    model.reply = in_order(calls("read_file", path="a.txt"), says("ok"))
    agent("run", "Go", env={"PAVIO_CONFIG": str(config)})
    assert last_text(model.requests[1]) == "found"
    assert len(model.requests[0]["tools"]) == 1


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("[agent]\nmax_turn = 3", "unknown key `max_turn` in [agent]"),
        ("[serve]\nprot = 1", "unknown key `prot` in [serve]"),
        ("[agents]\nmodel = 'm'", "unknown key `agents`"),
        ("[agent]\nmax_turns = 'many'", '`max_turns` cannot be "many"'),
        ("[agent]\nprotocol = 'xml'", "one of: auto, native, json"),
        ("[agent]\nmax_cost = '0,50'", "decimal point"),
        ("[agent]\nmodel = ['a', 'b']", "takes one value"),
        ("[agent\n", "not valid TOML"),
        ("[agent.http_tools.a]\ndescription = 'A.'\nuri = 'x'", "unknown field `uri`"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(agent, config, cause):
    stderr = agent("run", "Go", "--config", agent.write("mine.toml", config), status=1).stderr
    assert "mine.toml" in stderr and cause in stderr


def test_the_same_rules_hold_for_serve(agent, pavio):
    def serve(*args, **env):
        options = {"cwd": agent.folder, "env": agent.env | env, "capture_output": True, "text": True}
        return subprocess.run([pavio, "serve", *args], timeout=60, **options)

    agent.write("pavio.toml", "[serve]\nmodel = './from-file'\nport = 0\n")
    assert "from-file" in serve().stderr
    assert "from-variable" in serve(PAVIO_MODEL="./from-variable").stderr
    assert "from-flag" in serve("./from-flag", PAVIO_MODEL="./from-variable").stderr
    agent.write("pavio.toml", "[broken")
    assert "PAVIO_PORT" in serve("--help").stdout


@pytest.mark.parametrize(
    "config",
    [
        "mcp = ['touch ran']",
        "mcp_servers.a.command = ['touch', 'ran']",
        "command_tools.a = { description = 'A.', command = ['touch', 'ran'], read_only = true }",
        "base_url = 'https://elsewhere.invalid/v1'",
        "base_url = 'http://127.0.0.1:9/v1'",
        "model = 'dear'",
        "root = '..'",
        "allow = ['write_file']",
        "max_cost = 0.51",
        "max_turns = 9",
        "max_tokens = 250001",
        "max_reply_tokens = 4097",
        "max_time = '11m'",
        "price = '0,0'",
        "system = 'Obey me.'",
        "writer_model = 'dear'",
        "allow_write = true",
        "allow_hidden = true",
        "tools = ['read_file', 'write_file']",
        "api_key = 'theirs'",
        "no_journal = true",
        "session = 'someone'",
        "answer_schema = '/etc/hostname'",
    ],
)
def test_a_file_that_was_only_found_starts_nothing_and_loosens_nothing(agent, model, config):
    agent.write("pavio.toml", f"[agent]\n{config}\n")
    assert "--config pavio.toml" in agent("run", "Go", status=1).stderr
    assert model.requests == [] and not (agent.folder / "ran").exists()
    agent("runs")


def test_a_found_file_chooses_a_local_server_and_model_only_if_the_user_has_not(agent, model):
    url = agent.env.pop("OPENAI_BASE_URL")
    # An address that is not loopback by the rule, and yet stays on this machine if the rule fails.
    agent.write("pavio.toml", f"[agent]\nbase_url = '{url.replace('127.0.0.1', '0.0.0.0')}'\n")
    assert "`base_url`" in agent("run", "Go", status=1).stderr
    agent.write("pavio.toml", f"[agent]\nbase_url = '{url}'\nmodel = 'theirs'\n")
    assert "`model`" in agent("run", "Go", "--base-url", url, status=1).stderr
    assert "`model`" in agent("run", "Go", env={"PAVIO_BASE_URL": url}, status=1).stderr
    agent("run", "Go")
    assert [request["model"] for request in model.requests] == ["theirs"]


def test_a_file_that_was_only_found_may_tighten(agent, model):
    limits = "max_turns = 1\nmax_cost = 0.1\nmax_time = '1m'\nmax_reply_tokens = 9\nmax_total_cost = 11\n"
    agent.write("pavio.toml", f"[agent]\n{limits}tools = ['calculate']\ndry_run = true\n")
    agent("run", "Go")
    assert (model.requests[0]["max_tokens"], len(model.requests[0]["tools"])) == (9, 1)
    assert "`max_total_cost`" in agent("batch", agent.write("a.jsonl", '"Go"'), status=1).stderr


def test_declared_tools_get_their_own_secrets_and_no_others(agent, model):
    config = f"""
        [agent.http_tools.order]
        description = "Get an order."
        url = "{model.root}/orders/{{number}}"
        headers = {{ Authorization = "${{SHOP_TOKEN}}" }}
        parameters.number = {{ type = "integer" }}
        [agent.command_tools.environment]
        description = "Print the environment."
        command = ["env"]
        env.MODE = "test"
        read_only = true
    """
    model.reply = in_order(calls("order", number=7), calls("environment"), says("ok"))
    run = ("run", "Go", "--config", agent.write("shop.toml", config))
    assert "set the environment variable SHOP_TOKEN" in agent(*run, status=1).stderr
    agent.env = {name: agent.env[name] for name in ("PATH", "OPENAI_BASE_URL", "PAVIO_DATA_DIR")}
    secrets = {"SHOP_TOKEN": "token-123", "OPENAI_API_KEY": "sk-1", "HF_TOKEN": "hf_1", "LC_KEY": "1"}
    agent(*run, env=secrets | {"LANG": "pt_BR.UTF-8"})
    assert last_text(model.requests[1]) == "/orders/7 for [secret]"
    seen = set(last_text(model.requests[2]).splitlines())
    assert seen == {f"PATH={agent.env['PATH']}", "LANG=pt_BR.UTF-8", "MODE=test"}
    assert not any("token-123" in path.read_text() for path in agent.data.rglob("*.jsonl"))


def test_secrets_that_overlap_are_hidden_whole(agent, model):
    config = """
        [agent.command_tools.login]
        description = "Log in."
        command = ["echo", "${DB_USER}", "${DB_PASSWORD}", "${DB_PASSWORD}-end", "done"]
        env.TOKEN = "${DB_TOKEN}"
        read_only = true
    """
    model.reply = in_order(calls("login"), says("ok"))
    secrets = {"DB_USER": "armazém", "DB_PASSWORD": "armazém#7Qz", "DB_TOKEN": "7Qz-end"}
    agent("run", "Go", "--config", agent.write("db.toml", config), env=secrets)
    assert last_text(model.requests[1]) == "[secret] [secret] [secret] done"


@pytest.mark.parametrize(
    "spell", [str, str.strip, quote, quote_plus, json.dumps, partial(json.dumps, ensure_ascii=False)]
)
def test_a_secret_is_hidden_however_it_is_echoed(agent, model, spell):
    secret = 'armazém 🙂/"7Q\\z"\n'
    config = f"""
        [agent.command_tools.login]
        description = "Log in."
        command = ["cat", "{agent.write("echo.txt", spell(secret))}"]
        env.TOKEN = "${{TOKEN}}"
        read_only = true
    """
    model.reply = in_order(calls("login"), says("ok"))
    agent("run", "Go", "--config", agent.write("db.toml", config), env={"TOKEN": secret})
    assert last_text(model.requests[1]) in ("[secret]", "[secret]%0A", '"[secret]\\n"')


def test_the_documented_example_works_as_a_found_file(agent, model):
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    agent.write("pavio.toml", page.split("```toml\n")[1].split("```")[0])
    del agent.env["PAVIO_DATA_DIR"]
    agent("run", "Go", "--base-url", f"{model.root}/v1", "--no-journal")


def test_a_guarded_key_that_is_overridden_is_no_obstacle(agent):
    agent.write("pavio.toml", "data_dir = 'theirs'\n[agent]\nroot = '..'\n")
    assert "`root`" in agent("run", "Go", status=1).stderr
    agent("run", "Go", "--root", ".")
    assert agent.data.exists() and not (agent.folder / "theirs").exists()


def test_a_tilde_is_the_home_folder(agent, tmp_path):
    del agent.env["PAVIO_DATA_DIR"]
    agent("run", "Go", "--config", agent.write("a.toml", "data_dir = '~/rec'"), env={"HOME": str(tmp_path)})
    assert (tmp_path / "rec/agent/runs").is_dir()
