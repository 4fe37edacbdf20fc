"""Runs the manual's `python` blocks and its chip file, and checks each `# -> value` comment."""

import dataclasses
import re
from pathlib import Path

import pytest

import jnpu
from jnpu._chips.schema import field_paths

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def programs():
    """A page's blocks are one program, but the README's two examples each stand alone."""
    for page in PAGES:
        found = blocks(page, "python")
        for number, code in enumerate(found if page.name == "README.md" else ["\n".join(found)]):
            if code:
                marks = pytest.mark.slow if "import jnpu, torch" in code else ()
                yield pytest.param(page, code, marks=marks, id=f"{page.name}-{number}")


@pytest.mark.parametrize(("page", "code"), list(programs()))
def test_the_code_runs_and_prints_what_it_says(
    page, code, tmp_path, monkeypatch, capsys, everyday_promotion, request
):
    if "import jnpu, torch" in code:
        pytest.importorskip("transformers")
        request.getfixturevalue("card")
    monkeypatch.chdir(tmp_path)
    Path("my_chip.toml").write_text("".join(blocks(page, "toml")))
    Path("model.py").write_text(code)
    exec(compile(code, "model.py", "exec"), {})
    printed, promised = iter(capsys.readouterr().out.splitlines()), re.findall(r"# -> (.*)", code)
    assert promised
    for expected in promised:
        assert expected in printed, f"{expected!r} was not printed, or not in this order"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_and_chip_field_is_documented():
    api, chips = ((ROOT / "docs" / name).read_text() for name in ("api.md", "chips.md"))
    names = [name for name in vars(jnpu) if name[0] != "_" and name != "importlib"]
    names += [
        name
        for module in (jnpu.ops, jnpu.random, jnpu.races, jnpu.npu, jnpu.plot)
        for name in module.__all__
    ]
    assert [name for name in names if not re.search(rf"\b{name}\b", api)] == []
    operators = {f"aicore.{field.name}" for field in dataclasses.fields(jnpu.get_soc("toy").aicore)}
    fields = [field.rpartition(".")[2] for field in field_paths(jnpu.Soc) if field not in operators]
    assert [field for field in fields if not re.search(rf"`\[?{field}\]?`", chips)] == []
