"""Packages pavio-agent and the crates under it, then builds and runs a new crate from those archives alone.

    python scripts/agent_package.py [FLAGS FOR CARGO PACKAGE]

The new crate is the agent's README: its dependencies and its program. It must call its tool for a stand-in
server. Nothing is published.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

ROOT = Path(__file__).parent.parent
CRATES = ["pavio-api", "pavio-client", "pavio-agent"]
REQUIRED = ["README.md", "LICENSE-APACHE", "LICENSE-MIT"]
CALL = {"id": "a", "function": {"name": "order_status", "arguments": '{"number": 1042}'}}


class Handler(BaseHTTPRequestHandler):
    """Calls the tool, then answers with its result."""

    def do_GET(self) -> None:
        self.send({"data": [{"id": "m"}]})

    def do_POST(self) -> None:
        last = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]
        message = {"content": last["content"]} if last["role"] == "tool" else {"tool_calls": [CALL]}
        self.send({"choices": [{"message": message}]})

    def send(self, body: object) -> None:
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


def cargo(*args: str, env: dict[str, str] | None = None) -> str:
    # Debugging information would double the time and the disk that the two builds take.
    env = {"CARGO_PROFILE_DEV_DEBUG": "false"} | dict(os.environ) | (env or {})
    return subprocess.check_output(["cargo", *args], cwd=ROOT, env=env, text=True)


def write_new_crate(folder: Path, packages: dict[str, Path]) -> None:
    readme = (packages["pavio-agent"] / "README.md").read_text(encoding="utf-8")
    blocks = dict(re.findall(r"^```(toml|rust)\S*\n(.*?)^```", readme, re.MULTILINE | re.DOTALL))
    patches = "".join(f"{name} = {{ path = {json.dumps(str(path))} }}\n" for name, path in packages.items())
    head = '[package]\nname = "new-agent"\nedition = "2024"\n'
    (folder / "src").mkdir(parents=True)
    (folder / "src/main.rs").write_text(blocks["rust"], encoding="utf-8")
    (folder / "Cargo.toml").write_text(f"{head}{blocks['toml']}[patch.crates-io]\n{patches}")
    # The versions that the package was just verified with, so that their builds are used again.
    shutil.copy(packages["pavio-agent"] / "Cargo.lock", folder)


def main() -> None:
    metadata = json.loads(cargo("metadata", "--no-deps", "--format-version=1"))
    versions = {package["name"]: package["version"] for package in metadata["packages"]}
    target = Path(metadata["target_directory"])
    cargo("package", "--locked", *(f"--package={name}" for name in CRATES), *sys.argv[1:])

    with tempfile.TemporaryDirectory() as folder, HTTPServer(("127.0.0.1", 0), Handler) as server:
        packages = {name: Path(folder, f"{name}-{versions[name]}") for name in CRATES}
        for package in packages.values():
            with tarfile.open(target / "package" / f"{package.name}.crate") as archive:
                archive.extractall(folder, filter="data")
            if missing := [name for name in REQUIRED if not (package / name).is_file()]:
                raise SystemExit(f"{package.name} lacks {', '.join(missing)}")
        write_new_crate(Path(folder, "new"), packages)

        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"OPENAI_BASE_URL": f"http://127.0.0.1:{server.server_port}/v1"}
        answer = cargo("run", f"--manifest-path={folder}/new/Cargo.toml", f"--target-dir={target}", env=env)
    if "Order 1042 has shipped." not in answer:
        raise SystemExit(f"the new crate's agent answered {answer!r}")
    print(f"a new crate built an agent from {', '.join(CRATES)}, and it called its tool")


if __name__ == "__main__":
    main()
