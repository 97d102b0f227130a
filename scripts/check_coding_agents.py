"""Has Claude Code and Codex each edit a file through Pavio, against a scripted model.

usage: python3 scripts/check_coding_agents.py FOLDER

FOLDER gets both programs from npm, about 700 MB. They run with an empty home and with a proxy that refuses
all, so they reach only the local server. It exits with 1 if a file is not as the script wrote it.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from bench_servers import PAVIO, serving

PACKAGES = ["@anthropic-ai/claude-code@2.1.358", "@openai/codex@0.177.4"]
TEXT = 'olá, "mundo"\n'
PATCH = f"*** Begin Patch\n*** Update File: note.txt\n@@\n-old\n+{TEXT}*** End Patch\n"
CODEX_CONFIG = """
model_provider = "pavio"
check_for_update_on_startup = false
analytics.enabled = false
model_providers.pavio = {{ name = "Pavio", base_url = "{url}/v1" }}
"""


def call(name: str, **arguments: str) -> str:
    calls = json.dumps([{"name": name, "arguments": arguments}], ensure_ascii=False)
    return f"<tool_call>{calls}</tool_call>"


def replies(note: Path) -> list[dict[str, str]]:
    """Each is for the question, or for the result of the call before it."""
    edit = call("Edit", file_path=str(note), old_string="old\n", new_string=TEXT)
    return [
        {"say": "Done."},
        {"when": "Read it first.", "say": call("Read", file_path=str(note))},
        {"when": "1\told", "say": edit},
        {"when": "Patch it.", "say": call("apply_patch", input=PATCH)},
        {"when": "Use the shell.", "say": call("exec_command", cmd=f"printf %s '{TEXT}' > note.txt")},
        *(
            {"when": ending, "say": "Done."}
            for ending in ("has been updated", "M note.txt", "exited with code")
        ),
    ]


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    installed = Path(sys.argv[1]).resolve()
    subprocess.run(
        ["npm", "install", "--prefix", installed, "--no-audit", "--no-fund", *PACKAGES], check=True
    )
    claude, codex = (str(installed / "node_modules/.bin" / name) for name in ("claude", "codex"))
    codex_exec = [codex, "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "--model"]
    runs = {
        "Claude Code": [claude, "--permission-mode", "acceptEdits", "--print", "Read it first."],
        "Codex, with its custom tool": [*codex_exec, "gpt-5.5", "Patch it."],
        "Codex, with a model that it does not know": [*codex_exec, "tickets", "Use the shell."],
    }

    with tempfile.TemporaryDirectory() as folder, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        home, note, script = (
            Path(folder, "home"),
            Path(folder, "project/note.txt"),
            Path(folder, "script.json"),
        )
        (home / ".codex").mkdir(parents=True)
        note.parent.mkdir()
        script.write_text(json.dumps(replies(note)))
        names = ("--name", "claude-*", "--name", "gpt-*", "--name", "tickets")
        with serving(PAVIO, "serve", long_context(Path(folder)), "--script", script, *names) as server:
            (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=server.url))
            environment = {
                "PATH": os.environ["PATH"],
                "HOME": str(home),
                "HTTP_PROXY": proxy,
                "HTTPS_PROXY": proxy,
                "NO_PROXY": "127.0.0.1",
                "ANTHROPIC_BASE_URL": server.url,
                "ANTHROPIC_API_KEY": "unused",
                "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            }
            outcomes = [edits(name, command, note, environment) for name, command in runs.items()]
    sys.exit(not all(outcomes))


def long_context(folder: Path) -> Path:
    """SmolLM2's tokenizer and template, with room for these programs' prompts."""
    subprocess.run([PAVIO, "check", "smollm2-135m"], check=True, capture_output=True)
    hub = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"), "hub")
    saved = next(hub.glob("models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots/*/config.json"))
    (model := folder / "model").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (model / name).symlink_to(saved.with_name(name))
    config = json.loads(saved.read_text()) | {"max_position_embeddings": 65536}
    (model / "config.json").write_text(json.dumps(config))
    return model


def edits(name: str, command: list[str], note: Path, environment: dict[str, str]) -> bool:
    note.write_text("old\n")
    run = subprocess.run(
        command,
        cwd=note.parent,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    is_right = run.returncode == 0 and note.read_text(encoding="utf-8") == TEXT and "Done." in run.stdout
    print(f"{name}: {'edited the file' if is_right else f'FAILED {run.stdout} {run.stderr}'}")
    return is_right


if __name__ == "__main__":
    main()
