"""The demo's small project, and what its scripted model says about it."""

from relay.model.messages import Request
from relay.model.parts import parts_of
from relay.wrapper.setup.demo.provider import Answer

FILES = {
    "prices.py": "def total(prices):\n    return sum(prices[1:])\n\n\n"
    'assert total([3, 4]) == 7, "the first price is left out"\n',
    "CHANGES.txt": "0.2: total() skips the header row.\n0.3: callers no longer pass a header row.\n",
}
FIRST_PROMPT = "The check in prices.py fails. Find out why."
SECOND_PROMPT = "Fix it, and run the check again."
_READ_CODE, _READ_NOTES = "Read prices.py and say what total() does.", "Find out from CHANGES.txt why total() changed."


def _run(command: str, text: str = "", reasoning: str = "") -> Answer:
    return Answer(text, reasoning, [("terminal", {"command": command})])


def _steps() -> dict[str, list[Answer]]:
    delegate = ("delegate_task", {"tasks": [{"goal": _READ_CODE}, {"goal": _READ_NOTES}]})
    return {
        FIRST_PROMPT: [
            _run("python3 prices.py", "I'll run the check first.", "See the failure before guessing at it."),
            Answer(
                "It fails. I'll have the code and its history read side by side.",
                "Two separate questions, so delegate both.",
                [delegate],
            ),
            Answer(
                "total() still skips a header row that callers stopped passing in 0.3, so it drops the first price."
            ),
        ],
        _READ_CODE: [_run("cat prices.py"), Answer("total() sums prices[1:], which leaves out the first item.")],
        _READ_NOTES: [_run("cat CHANGES.txt"), Answer("0.2 skipped a header row; since 0.3 there is none.")],
        SECOND_PROMPT: [
            _run(
                "sed -i.bak 's/prices\\[1:\\]/prices/' prices.py && python3 prices.py && echo passed",
                reasoning="Drop the slice.",
            ),
            Answer("Fixed: total() now sums every price, and the check passes."),
        ],
    }


class Script:
    """Its token counts are sizes over four, and it caches prompts as providers do: by their longest known prefix."""

    def __init__(self) -> None:
        self._has_been_busy = False
        self._prefixes: set[tuple[bytes, ...]] = set()

    def __call__(self, request: Request) -> Answer:
        if request.tools and not self._has_been_busy:
            self._has_been_busy = True
            return Answer("The scripted model is busy; try again.", status=429)
        answer, parts = self._answer(request), parts_of(request)
        prefixes = [
            tuple(part.key for part in parts[:length]) for length in range(len(request.tools) + 1, len(parts) + 1)
        ]
        cached = max((len(prefix) for prefix in prefixes if prefix in self._prefixes), default=0)
        self._prefixes.update(prefixes)
        answer.prompt_tokens, answer.cached_tokens = (
            sum(part.size for part in each) // 4 for each in (parts, parts[:cached])
        )
        answer.completion_tokens = len(f"{answer.text}{answer.reasoning}{answer.tools}") // 4
        answer.seconds = 0.2 + answer.completion_tokens / 150
        return answer

    def _answer(self, request: Request) -> Answer:
        steps, replies = _steps(), 0
        for message in reversed(request.history if request.tools else ()):
            if message.role == "user" and (prompt := next((each for each in steps if each in message.text), None)):
                return steps[prompt][min(replies, len(steps[prompt]) - 1)]
            replies += message.role == "assistant"
        return Answer("Fix the price total")
