"""A tool's failure, where no hook reports it."""

import pytest

from relay.hooks.program.adapter import failure_in
from support.rig import Rig, assistant, completion, only_trace, result, tools_of, user

REPORTED = "the tool reported an error"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"returncode": 1, "output": "no such file"}', "exit code 1"),
        ('\n{\n  "exit_code": -9\n}\n', "exit code -9"),
        ("{'returncode': 2, 'stdout': \"it's\", 'stderr': None}", "exit code 2"),
        ("<returncode>127</returncode>\n<output>\nnot found\n</output>", "exit code 127"),
        ("<exception>timed out</exception>\n<returncode>-1</returncode>", "exit code -1"),
        ("CompletedProcess(args=['ls', 'x'], returncode=2, stdout='')", "exit code 2"),
        ('{"is_error": true, "content": "no"}', REPORTED),
        ('{"isError": true, "content": [{"type": "text", "text": "no"}]}', REPORTED),
        ('{"error": "no such order\\nat line 3"}', "no such order"),
        ('{"error": {"code": 404, "message": "not found"}, "result": null}', "not found"),
        ('{"success": false, "error": "denied", "path": "/etc"}', "denied"),
        ('{"status": "error", "message": "denied"}', "denied"),
        ("An error occurred while running the tool.", "An error occurred while running the tool."),
        ("Tool 'look' timed out after 1.5 seconds.", "Tool 'look' timed out after 1.5 seconds."),
        ("No such file.\n\nFix the errors and try again.", "No such file."),
        ("Error: ValueError('no')\n Please fix your mistakes.", "Error: ValueError('no')"),
        ("Error: a is not a valid tool, try one of [b, c].", "Error: a is not a valid tool, try one of [b, c]."),
    ],
)
def test_a_failure_is_read_from_the_results_frame(text, cause):
    assert failure_in(text) == cause


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"returncode": 0, "output": "{\\"returncode\\": 1}", "error": "warning: old"}',
        "<returncode>0</returncode>\n<output><returncode>1</returncode></output>",
        'The log has {"exit_code": 1} and <returncode>1</returncode>.',
        '{"exit_code": true}',
        '{"error": null, "result": 3}',
        '{"error": "None"}',
        '{"error": 0.03}',
        '{"errors": []}',
        '{"is_error": false, "content": "Error: none"}',
        '{"job": 7, "error": "timeout", "owner": "ann"}',
        '{"result": {"error": "timeout", "exit_code": 1}}',
        '{"status": "ok", "error": "recovered from one"}',
        '{"ok": false}',
        "Error: disk full\n(the last line of app.log)",
        "grep found: An error occurred while running the tool.",
        "{'error': <object at 0x1>}",
        "{'error'}",
        "{'a': " * 500 + "1" + "}" * 500,
    ],
    ids=lambda text: text[:40],
)
def test_a_result_that_only_mentions_an_error_is_no_failure(text):
    assert failure_in(text) == ""


@pytest.mark.parametrize("metadata_only", ["false", "true"])
def test_the_record_has_the_failure_even_with_no_content(world, metadata_only):
    world.user_config(f'[[components]]\nkind = "masking"\nconfig.metadata_only = {metadata_only}', "plugins.toml")
    asked = [user("Go"), assistant(None, "a", "b", "c")]
    texts = ('{"returncode": 1, "output": "x"}', '{"is_error": true, "output": "y"}', '{"returncode": 0}')
    with Rig() as rig:
        rig.call(asked[:1], completion(asked[1]))
        rig.call([*asked, *map(result, "abc", texts)], "Done")
    assert [tool.error for tool in tools_of(only_trace())] == ["exit code 1", REPORTED, ""]
