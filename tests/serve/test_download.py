"""Downloads from a stand-in for the Hugging Face hub: pins, updates, and what may go wrong on the way."""

import json
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hub import Hub, etag, is_large, read_files

FIXTURES = Path(__file__).parents[2] / "crates/engine/tests/fixtures"
REPOSITORY = "someone/tiny"
SHARD = "model-00002-of-00003.safetensors"
TEMPLATE = "chat_template.jinja"


@pytest.fixture
def files(tiny):
    (tiny / TEMPLATE).write_text("{% for it in messages %}<s>{{ it.content }}</s>{% endfor %}")
    return read_files(tiny)


@pytest.fixture
def hub(files, tmp_path):
    with Hub(tmp_path / "huggingface") as hub:
        unread = {"pytorch_model.bin": b"the same weights in a format that is not read", "README.md": b"Hi"}
        hub.first = hub.push(REPOSITORY, files | unread)
        hub.snapshot = hub.folder(REPOSITORY) / "snapshots" / hub.first
        yield hub


@pytest.fixture
def commits(check, hub):
    """The commits that `pavio check` takes, and finds sound."""

    def run(*arguments, env=None):
        result = check(*arguments, "--threads", 1, env=env or hub.env)
        assert result.returncode == 0, result.stdout + result.stderr
        return re.findall(r"^commit +\S+@(\w+)$", result.stderr, re.MULTILINE)

    return run


def retrained(files):
    """Other weights in one shard: the sign of its last is turned."""
    return files | {SHARD: files[SHARD][:-1] + bytes([files[SHARD][-1] ^ 0x80])}


def answer(serve, model, *flags, env=None):
    with serve(model, "--threads", 1, *flags, env=env) as server:
        reply = server.client.completions.create(model=server.model, prompt="Hi", temperature=0, logprobs=0)
        return reply.choices[0].logprobs.token_logprobs


def cache_as_other_programs_do(hub, commit, files):
    """The layout of `huggingface_hub` and of the first release. A blob has the name that the hub gave."""
    root = hub.folder(REPOSITORY)
    for folder in ("blobs", "refs", f"snapshots/{commit}"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        blob = f"blobs/{etag(name, hub.commits[REPOSITORY, commit][name])}"
        (root / blob).write_bytes(contents)
        (root / "snapshots" / commit / name).symlink_to(f"../../{blob}")
    (root / "refs/main").write_text(commit)


def test_a_model_is_downloaded_once_and_then_serves_without_a_request(serve, hub, tiny, files):
    expected = answer(serve, tiny)
    assert answer(serve, REPOSITORY, env=hub.env) == expected != []
    assert hub.take_fetched() == sorted(files) and read_files(hub.snapshot) == files
    assert all(str((hub.snapshot / it).readlink()) == f"../../blobs/{etag(it, files[it])}" for it in files)
    assert (hub.folder(REPOSITORY) / "refs/main").read_text() == hub.first
    hub.requests.clear()
    assert answer(serve, REPOSITORY, env=hub.env) == answer(serve, REPOSITORY, env=hub.offline) == expected
    assert hub.requests == []


def test_the_cached_commit_is_served_until_an_update_which_fetches_only_what_changed(commits, hub, files):
    assert commits(REPOSITORY) == [hub.first]
    hub.take_fetched()
    second = hub.push(REPOSITORY, files | {"README.md": b"Hello"})
    assert commits(REPOSITORY) == [hub.first]
    assert commits(REPOSITORY, "--update") == [second] and hub.take_fetched() == []
    third = hub.push(REPOSITORY, retrained(files))
    assert commits(REPOSITORY, "--update") == [third] and hub.take_fetched() == [SHARD]
    assert commits(REPOSITORY, env=hub.offline) == [third]
    assert commits(f"{REPOSITORY}@{hub.first}", env=hub.offline) == [hub.first]
    assert commits(REPOSITORY) == [third], "a look at an old commit moves no pin"


def test_another_program_that_updates_the_cache_changes_nothing(commits, hub, files):
    commits(REPOSITORY)
    cache_as_other_programs_do(hub, hub.push(REPOSITORY, retrained(files)), retrained(files))
    assert commits(REPOSITORY) == [hub.first]


def test_an_update_that_fails_leaves_the_old_commit_serving(commits, refusal, hub, files):
    commits(REPOSITORY)
    hub.push(REPOSITORY, retrained(files))
    hub.faults[SHARD] = "cut"
    assert SHARD in refusal(REPOSITORY, "--update", env=hub.env)
    assert re.search("HF_HUB_OFFLINE.*without --update", refusal(REPOSITORY, "--update", env=hub.offline))
    assert commits(REPOSITORY) == commits(REPOSITORY, env=hub.offline) == [hub.first]
    assert (hub.folder(REPOSITORY) / "refs/main").read_text() == hub.first


def test_a_base_and_an_adapter_each_take_a_revision(commits, serve, refusal, hub, files, tiny):
    base = read_files(FIXTURES / "families/qwen2")
    tokenizer = json.loads(files["tokenizer.json"])
    size = json.loads(base["config.json"])["vocab_size"]
    tokenizer["model"]["vocab"] = dict(list(tokenizer["model"]["vocab"].items())[:size])
    base |= {name: files[name] for name in ("tokenizer_config.json", TEMPLATE)}
    base["tokenizer.json"] = json.dumps(tokenizer).encode()
    adapter = read_files(FIXTURES / "adapters/lora")
    tagged = [hub.push("team/base", base, "v1"), hub.push("team/tuned", adapter, "refs/pr/2")]
    newest = [hub.push("team/base", base), hub.push("team/tuned", adapter)]

    assert commits("team/base@v1", "--lora", "a=team/tuned@refs/pr/2") == tagged
    assert commits("team/tuned", "--base", f"team/base@{tagged[0]}") == [newest[1], tagged[0]]
    later = hub.push("team/tuned", adapter)
    assert commits("team/base", "--lora", "team/tuned") == newest
    assert commits("team/base", "--lora", "team/tuned", "--update") == [newest[0], later]
    with serve("team/base@v1", "--lora", "a=team/tuned@refs/pr/2", "--threads", 1, env=hub.offline) as server:
        assert [model.id for model in server.client.models.list()] == ["team/base", "a"]

    assert "give only one" in refusal("team/base@v1", "--revision", "main", env=hub.env)
    assert "no branch or tag" in refusal("team/base@../../v1", env=hub.env)
    assert commits(shutil.copytree(tiny, tiny.with_name("run@2"))) == []


def test_a_mirror_that_describes_only_branches_serves_their_commits(commits, refusal, hub, files):
    hub.is_mirror = True
    assert commits(f"{REPOSITORY}@{hub.first}") == [hub.first] and read_files(hub.snapshot) == files
    second, third = (hub.push(REPOSITORY, retrained(files)) for _ in range(2))
    assert commits(REPOSITORY) == [third]
    assert "404" in refusal(f"{REPOSITORY}@{second}", env=hub.env)


def test_a_repository_with_more_files_than_one_answer_lists_is_read_whole(commits, hub, files):
    commit = hub.push(REPOSITORY, files | {f"checkpoint-{step}/config.json": b"{}" for step in range(1000)})
    assert commits(REPOSITORY) == [commit] and hub.take_fetched() == sorted(files)


def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_downloaded(refusal, hub):
    assert "does not fit" in refusal(REPOSITORY, "--kv-memory", "100TiB", env=hub.env)
    fetched = hub.take_fetched()
    assert "config.json" in fetched and not any(map(is_large, fetched))


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        (TEMPLATE, 429, "429"),
        (TEMPLATE, "garbled", "digest"),
        (SHARD, 503, "503"),
        (SHARD, "garbled", "digest"),
        (SHARD, "cut", "network"),
        (SHARD, "cut without a length", "network"),
        (SHARD, "stalled", "timed out"),
    ],
)
def test_a_bad_answer_is_never_cached_and_the_next_start_mends_it(
    commits, refusal, hub, files, name, fault, cause
):
    hub.faults[name] = fault
    error = refusal(REPOSITORY, env=hub.env | {"HF_HUB_DOWNLOAD_TIMEOUT": "2" if fault == "stalled" else ""})
    assert name in error and cause in error and " again" in error
    assert not (hub.snapshot / name).exists()
    assert "HF_HUB_OFFLINE" in refusal(REPOSITORY, env=hub.offline)
    hub.faults.clear()
    hub.fetched.clear()
    commits(REPOSITORY)
    assert read_files(hub.snapshot) == files
    [start] = [start for fetched, start in hub.fetched if fetched == name]
    assert (start > 0) == (fault in ("cut", "cut without a length", "stalled")), "it goes on where it stopped"


def test_a_hub_that_never_answers_is_given_up(refusal, hub):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HUB_DOWNLOAD_TIMEOUT": "1"}
        assert "timed out" in refusal(REPOSITORY, env=hub.env | env)


def test_a_gated_model_says_how_to_get_access(commits, refusal, hub):
    hub.token, hub.is_gated = "secret", True
    for token in ("", "another"):
        error = refusal(REPOSITORY, env=hub.env | {"HF_TOKEN": token})
        assert re.search(
            rf"is gated: accept its terms at https://huggingface.co/{REPOSITORY}.*HF_TOKEN", error
        )
    (hub.cache.parent / "token").write_text("secret\n")
    assert commits(REPOSITORY) == [hub.first]


@pytest.mark.parametrize("name", [SHARD, TEMPLATE])
def test_a_file_that_was_truncated_in_the_cache_is_downloaded_again(commits, refusal, hub, files, name):
    commits(REPOSITORY)
    (hub.snapshot / name).write_bytes(files[name][:-9])
    assert name in refusal(REPOSITORY, env=hub.offline)
    hub.take_fetched()
    commits(REPOSITORY)
    assert hub.take_fetched() == [name] and read_files(hub.snapshot) == files


def test_a_cache_that_another_program_wrote_serves_its_own_commit(commits, hub, files):
    cache_as_other_programs_do(hub, hub.first, files)
    hub.push(REPOSITORY, retrained(files))
    assert commits(REPOSITORY, env=hub.offline) == [hub.first]
    hub.outage = 503
    assert commits(REPOSITORY) == [hub.first]
    hub.outage = None
    assert commits(REPOSITORY) == [hub.first] and hub.fetched == []


def test_a_cache_with_an_error_page_or_without_a_file_is_mended(commits, refusal, hub, files):
    spoilt = files | {TEMPLATE: b"<html>Sorry</html>"}
    del spoilt["tokenizer_config.json"]
    cache_as_other_programs_do(hub, hub.first, spoilt)
    assert TEMPLATE in refusal(REPOSITORY, env=hub.offline)
    commits(REPOSITORY)
    assert hub.take_fetched() == [TEMPLATE, "tokenizer_config.json"] and read_files(hub.snapshot) == files


def test_starts_at_the_same_time_fetch_each_file_once(commits, hub, files):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(commits, [REPOSITORY] * 3)) == [[hub.first]] * 3
    assert hub.take_fetched() == sorted(files)
