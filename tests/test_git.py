"""A repository's name and branch, read from the files of real repositories."""

import pytest

from relay.util.git import branch_at, repository_at, repository_named_by
from support.world import git, make_repository

SHOP = "git.test/team/shop"


@pytest.mark.parametrize(
    "url",
    [
        "https://git.test/team/shop",
        "https://git.test/team/shop.git/",
        "https://Git.Test:8443/Team/Shop.git",
        "https://ada:hunter2@git.test/team/shop.git",
        "https://ada:hun/ter@2@git.test/team/shop.git",
        "https://git.test/team/shop.git?private_token=hunter2",
        "ssh://git@git.test:2222/team/shop.git",
        "git@git.test:team/shop.git",
        "git.test:/team/shop",
        "hg::https://ada:hunter2@git.test/team/shop",
        "gcrypt::git@git.test:team/shop.git",
    ],
)
def test_every_form_of_a_remote_has_one_name_with_no_login(url):
    assert repository_named_by(url) == SHOP


@pytest.mark.parametrize(
    "url",
    ["", "/srv/shop.git", "../shop", "file:///srv/shop", "file:///home/ada@corp/shop", "C:\\shop", "https://a:b@host"],
)
def test_a_folder_or_a_bare_host_is_no_remote(url):
    assert repository_named_by(url) == ""


@pytest.mark.parametrize("remote", [None, "git@git.test:team/shop.git"])
def test_clones_and_worktrees_are_one_repository(tmp_path, remote):
    main = make_repository(tmp_path / "main", remote)
    git(main, "worktree", "add", "-b", "fix/login", "../tree")
    git(tmp_path, "clone", "main", "clone")
    roots = [str(tmp_path / name) for name in ("main", "tree", "clone")]
    assert list(map(repository_at, roots)) == [SHOP if remote else str(main.resolve())] * 3
    assert list(map(branch_at, roots)) == ["trunk", "fix/login", "trunk"]
    git(main, "checkout", "--detach")
    assert branch_at(str(main)) == ""


def test_origin_comes_before_other_remotes(tmp_path):
    make_repository(tmp_path)
    git(tmp_path, "remote", "add", "mirror", "https://mirror.test/shop")
    assert repository_at(str(tmp_path)) == "mirror.test/shop"
    git(tmp_path, "remote", "add", "origin", f"https://{SHOP}")
    assert repository_at(str(tmp_path)) == SHOP
