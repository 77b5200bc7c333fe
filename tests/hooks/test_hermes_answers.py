import pytest

from relay.hooks.hermes.adapter import HermesAnswers
from relay.model.messages import Message, Request


@pytest.mark.parametrize(("rest", "is_side"), [(" and update the skill library.", True), (" and find my bug.", False)])
def test_only_hermess_own_review_is_a_side_call(rest, is_side):
    request = Request(api="chat", history=(Message("user", (f"Review the conversation above{rest}",)),))
    assert HermesAnswers().is_side_call(request) == is_side
