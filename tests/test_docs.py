import re

from relay.config.files import ConfigFile
from relay.wrapper.registry import REGISTRY
from support.reference import PAGE, reference
from support.world import ROOT

PAGES = {path: path.read_text() for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}


def test_the_config_examples_load_with_no_warning():
    examples = [(path, text) for path, page in PAGES.items() for text in re.findall(r"```toml\n(.*?)```", page, re.S)]
    assert examples
    for path, text in examples:
        assert (
            ConfigFile(path / ("plugins.toml" if "[[components]]" in text else "config.toml"), REGISTRY, text).warnings
            == []
        )


def test_the_reference_of_commands_is_current():
    assert PAGES[PAGE] == reference(), "docs/commands.md is stale. Run: make docs"


def test_the_reference_is_the_same_in_any_terminal_and_home(world, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    wide = reference()
    monkeypatch.setenv("COLUMNS", "50")
    assert reference() == wide
    assert [path for path in (world.home, world.project, ROOT) if f"{path}/" in wide] == []


def test_links_lead_somewhere():
    for path, page in PAGES.items():
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page):
            target = path.parent / name if name else path
            assert target.exists(), (path, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", PAGES[target.resolve()], re.M)
                assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], path
