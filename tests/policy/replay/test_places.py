import json

import pytest

from relay.policy.replay.matcher import is_same
from relay.policy.replay.places import Places, folder_swaps


@pytest.mark.parametrize(
    ("recorded", "moved"),
    [
        ("rm /h/shop/a /h/shop", "rm /new/a /new"),
        ("It is in /h/shop.", "It is in /new."),
        ("cc -I/h/shop file:///h/shop/a", "cc -I/new file:///new/a"),
        (r'run("a\n/h/shop/b")', r'run("a\n/new/b")'),
        ("cd ~/shop; cd $HOME/shop/a", "cd /new; cd /new/a"),
        ("/h/shop2 /h/shop-old /h/shop.bak /mnt/h/shop", "/h/shop2 /h/shop-old /h/shop.bak /mnt/h/shop"),
    ],
)
def test_only_paths_within_the_project_move(recorded, moved):
    assert Places(folder_swaps("/h/shop", "/h/shop", "/h", "/new", is_a_like_root=False)).moved(recorded) == moved


@pytest.mark.parametrize(
    ("now", "is_a_like_root", "moved"),
    [("/new/src", False, "/new/src/a /new/b"), ("/new", True, "/new/src/a /new/b"), ("/new", False, "/new/a /new/b")],
)
def test_a_session_in_a_subfolder(now, is_a_like_root, moved):
    swaps = folder_swaps("/shop", "/shop/src", "", now, is_a_like_root=is_a_like_root)
    assert Places(swaps).moved("/shop/src/a /shop/b") == moved


def test_escaped_arguments_and_made_ids_move_and_signed_reasoning_does_not():
    places = Places({"/é": "/new"})
    places.note_id("4711", "815")
    assert places.moved("/tasks/4711.output") == "/tasks/815.output"
    body = {"thinking": "/é", "arguments": json.dumps({"data": "/é/a", "session_id": 4711})}
    moved = places.moved_json(body)
    assert (moved["thinking"], json.loads(moved["arguments"])) == ("/é", {"data": "/new/a", "session_id": 815})


def test_a_mask_stands_for_any_text_and_no_more():
    assert is_same("key=[masked] and [masked].", "key=a b and c.")
    assert not is_same("key=[masked] and so on", "key=a but not")
