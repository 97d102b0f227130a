"""Completions, the version, and the release archive."""

import hashlib
import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def output(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def test_bash_completes_commands_flags_and_values(pavio):
    def complete(*words):
        script = 'eval "$("$0" completions bash)"; COMP_WORDS=(pavio "$@"); COMP_CWORD=$#; '
        script += '_pavio pavio "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"'
        return output("bash", "-c", script, pavio, *words).split()

    assert complete("audit", "ver") == ["verify"]
    assert complete("serve", "--conf") == ["--config"]
    assert complete("serve", "--quantize", "q") == ["q8_0", "q4_k"]


def test_the_release_archive_holds_a_binary_that_names_its_features(pavio, tmp_path):
    output(ROOT / "scripts/release-archive", "--out", tmp_path, env=os.environ | {"PAVIO_BIN": str(pavio)})
    [archive] = tmp_path.glob("*.tar.gz")
    assert (
        Path(f"{archive}.sha256").read_text().split()[0] == hashlib.sha256(archive.read_bytes()).hexdigest()
    )
    output("tar", "-xf", archive, cwd=tmp_path)
    folder = tmp_path / archive.name.removesuffix(".tar.gz")
    assert re.fullmatch(r"pavio \d+\.\d+\.\d+ \(cpu\)\n", output(folder / "pavio", "--version"))
    for link in re.findall(r"\]\(([^:)#]+)[#)]", (folder / "README.md").read_text(encoding="utf-8")):
        assert (folder / link).exists(), link
