"""A replay never destroys work that is not committed."""

import shlex
import subprocess
import sys

import pytest

from relay.util.errors import RelayError
from relay.wrapper.run import backup
from relay.wrapper.setup.demo.provider import Answer
from support.world import write

AGENT = """
import json, os, urllib.request
body = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": "Tidy up."}]}).encode()
headers = {"content-type": "application/json"}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
os.system(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
"""
MINE = {"tracked.txt": "edited", "new folder/é\nb.txt": "untracked", ".env": "ignored", "local.toml": "overlooked"}


def git(world, *words):
    argv = ["git", "-c", "user.name=relay", "-c", "user.email=relay@a.test", *words]
    subprocess.run(argv, cwd=world.project, env=world.env, check=True, capture_output=True)


def commit(world, files):
    for name, text in files.items():
        write(world.project / name, text)
    for words in (["init"], ["add", "."], ["commit", "-m", "Begin"]):
        git(world, *words)


def record(world, provider, command):
    provider.script = lambda _: Answer(command)
    agent = write(world.root / "agent.py", AGENT)
    world.run("run", "--openai-base-url", provider.url, "--", sys.executable, agent)


def put_back(told):
    (command,) = (line.partition("back: ")[2] for line in told.splitlines() if "to put it back" in line)
    subprocess.run(shlex.split(command), check=True)


def kept(world):
    return sorted(path.name for path in world.home.glob("**/backups/*/**/*") if path.is_file())


@pytest.mark.slow
@pytest.mark.parametrize("is_a_repository", [True, False])
def test_what_a_replay_overwrites_or_deletes_can_be_put_back(world, provider, is_a_repository):
    if is_a_repository:
        commit(world, {"tracked.txt": "old", "local.toml": "old", ".gitignore": ".env"})
        git(world, "update-index", "--assume-unchanged", "local.toml")
    record(world, provider, "echo draft > tracked.txt; echo draft > local.toml; rm -rf new* .env")
    for name, text in (MINE | {"untouched.txt": "spared"}).items():
        write(world.project / name, text)
    told = world.run("replay", "last", "--yes").stderr
    assert (world.project / "tracked.txt").read_text() == "draft\n"
    assert kept(world) == [".env", "local.toml", "tracked.txt", "é\nb.txt"]
    put_back(told)
    assert {name: (world.project / name).read_text() for name in MINE} == MINE


@pytest.mark.slow
def test_a_path_that_is_not_rewritten_cannot_destroy_the_recorded_projects_work(world, provider):
    commit(world, {"notes.txt": "old"})
    record(world, provider, f"cd {world.project.parent}; echo draft > {world.project.name}/notes.txt")
    notes = write(world.project / "notes.txt", "mine")
    told = world.run("replay", "last", "--yes", "--scratch").stderr
    assert notes.read_text() == "draft\n"
    put_back(told)
    assert notes.read_text() == "mine"


@pytest.mark.slow
def test_work_that_is_too_large_to_back_up_is_refused_until_the_user_accepts_that(world, provider):
    commit(world, {".gitignore": "*.bin"})
    record(world, provider, "echo ran")
    source = world.json("show")["id"]
    with (world.project / "big.bin").open("wb") as sparse:
        sparse.truncate(2_000_000_000)
    refused = world.run("replay", source, "--yes", code=1)
    assert (refused.stdout, "big.bin. Move it away, or pass --force" in refused.stderr) == ("", True)
    assert "ignored by git: big.bin" in world.run("replay", source, "--yes", "--force").stderr
    (world.project / "big.bin").rename(world.project / "big.csv")
    refused = world.run("replay", source, "--yes", code=1)
    assert (refused.stdout, "--no-backup" in refused.stderr) == ("", True)
    assert world.run("replay", source, "--yes", "--no-backup").stdout == "ran\n"
    (world.project / "big.csv").unlink()


def test_a_link_is_copied_as_a_link_and_nothing_stays_of_what_did_not_change(world):
    commit(world, {"docs/a.txt": "old", "clean.txt": "committed"})
    outside = (world.project / "docs").rename(world.root / "outside")
    (world.project / "docs").symlink_to(outside)
    for name in ("env/pyvenv.cfg", "node_modules/a.js", "mine.txt"):
        write(world.project / name, "x")
    work = backup.work_in(world.project)
    assert sorted(path.name for path in work.files) == ["docs", "mine.txt"]
    with backup.backed_up(work):
        assert kept(world).count("mine.txt") == 1
    assert (list(world.home.glob("**/backups/*")), (outside / "a.txt").read_text()) == ([], "old")


def survives(world, capsys, paths, work=None):
    """Overwrite these files under a backup, put them back as relay says, and tell whether each is as it was."""
    before = [path.read_text() for path in paths]
    with backup.backed_up(work or backup.work_in(world.project)):
        for path in paths:
            path.write_text("overwritten")
    put_back(capsys.readouterr().err)
    return [path.read_text() for path in paths] == before


def test_what_is_saved_while_relay_asks_is_backed_up(world, capsys):
    commit(world, {"notes.txt": "old"})
    work = backup.work_in(world.project)
    assert survives(world, capsys, [write(world.project / "notes.txt", "mine")], work)


@pytest.mark.parametrize("name", [".env", "code.py", "new.py"])
def test_work_in_a_submodule_is_backed_up(world, capsys, name):
    write(world.project / "lib/.gitignore", ".env")
    write(world.project / "lib/code.py", "old")
    for words in (["init"], ["add", "."], ["commit", "-m", "Begin"]):
        git(world, "-C", "lib", *words)
    commit(world, {"notes.txt": "old"})
    assert survives(world, capsys, [write(world.project / "lib" / name, "mine")])


@pytest.mark.parametrize("is_tracked", [True, False])
def test_what_a_link_leads_to_is_backed_up(world, capsys, is_tracked):
    (world.project / ".env").symlink_to(write(world.root / "shared/.env", "mine"))
    (world.project / "data").symlink_to(write(world.root / "shared/data/a.csv", "1,2").parent)
    commit(world, {".gitignore": "" if is_tracked else ".env\ndata"})
    assert survives(world, capsys, [world.project / ".env", world.project / "data/a.csv"])
    assert (world.project / ".env").is_symlink()


def test_the_current_folder_is_backed_up_though_it_is_in_a_large_ignored_one(world, capsys, monkeypatch):
    commit(world, {".gitignore": "code"})
    mine = write(world.project / "code/app/notes.txt", "mine")
    monkeypatch.chdir(mine.parent)
    with (world.project / "code/big.bin").open("wb") as sparse:
        sparse.truncate(60_000_000)
    assert survives(world, capsys, [mine], backup.work_in(world.project, allows_gaps=True))


def test_a_large_ignored_folder_is_left_out_unasked_only_if_it_can_be_made_again(world):
    commit(world, {".gitignore": "data\n.tox"})
    for number in range(1100):
        write(world.project / f".tox/{number}", "")
    work = backup.work_in(world.project)
    (world.project / ".tox").rename(world.project / "data")
    with pytest.raises(RelayError, match=r"data\. Move it away"), backup.backed_up(work):
        pytest.fail("it ran")
    write(world.project / "data/CACHEDIR.TAG", "")
    assert backup.work_in(world.project).left_out == []


def shell(world, script):
    author = {f"GIT_{who}_{part}": "a@a.test" for who in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
    done = subprocess.run(["sh", "-ec", script], cwd=world.project, env=world.env | author, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


STASHES_AND_A_BRANCH = """
git init -q; echo old > a; git add a; git commit -qm Begin
git checkout -qb topic; echo branched > a; git commit -qam Work; git checkout -q -
echo first > a; git stash push -qm "it's one"; echo second > b; git stash push -qum two
"""
DROPS_THEM = "git stash clear; git branch -D topic; git reflog expire --expire=now --all; git gc -q --prune=now"


@pytest.mark.parametrize(
    ("folder", "preparation", "harm"),
    [
        (".", "", DROPS_THEM),
        (".", "git update-ref refs/remotes/origin/main HEAD", DROPS_THEM),
        (".", "", "rm -rf .git"),
        ("nested", "cd ..; git init -q", "rm -rf ../nested"),
    ],
    ids=["dropped", "partly pushed", "no repository", "no nested repository"],
)
def test_dropped_stashes_and_branches_can_be_brought_back(world, capsys, folder, preparation, harm):
    shell(world, f"mkdir -p {folder}; cd {folder}; {STASHES_AND_A_BRANCH}{preparation}")
    stashes = shell(world, f"cd {folder}; git stash list --format='%H %gs'")
    with backup.backed_up(backup.work_in(world.project)):
        shell(world, f"cd {folder}; {harm}")
    shell(world, capsys.readouterr().err.partition("to bring them back: ")[2].splitlines()[0])
    assert shell(world, f"cd {folder}; git stash list --format='%H %gs'") == stashes
    shown = "git show stash@{1}:a stash@{0}^3:b $(git branch --list 'recovered/topic-*'):a"
    assert shell(world, f"cd {folder}; {shown}") == "first\nsecond\nbranched\n"


def test_a_staged_version_that_its_file_has_gone_on_from_can_be_brought_back(world, capsys):
    shell(world, "git init -q; echo old > a; git add a; git commit -qm Begin; echo staged > a; git add a; echo new > a")
    with backup.backed_up(backup.work_in(world.project)):
        pass
    assert (kept(world), "dropped" in capsys.readouterr().err) == ([], False)
    with backup.backed_up(backup.work_in(world.project)):
        shell(world, "git reset -q --hard; git gc -q --prune=now")
    shell(world, capsys.readouterr().err.partition("to bring them back: ")[2].splitlines()[0])
    assert shell(world, "git stash pop -q --index; git show :a; cat a") == "staged\nnew\n"


def test_commits_that_are_only_built_on_or_merged_leave_no_backup(world, capsys):
    shell(world, STASHES_AND_A_BRANCH)
    with backup.backed_up(backup.work_in(world.project)):
        shell(world, "git merge topic; git branch -d topic; git commit --allow-empty -m More; echo x > a; git stash")
    assert (kept(world), "dropped" in capsys.readouterr().err) == ([], False)


def test_a_backup_that_cannot_be_made_stops_the_replay(world, monkeypatch):
    write(world.project / "mine.txt", "x")
    monkeypatch.setenv("NEMO_RELAY_DATA_DIR", str(write(world.root / "a file", "")))
    with pytest.raises(RelayError, match="cannot back up"), backup.backed_up(backup.work_in(world.project)):
        pytest.fail("it ran")
