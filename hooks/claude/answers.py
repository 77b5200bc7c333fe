"""How Claude Code is stopped."""

from relay.hooks.common.answers import LifecycleAnswers


class ClaudeAnswers(LifecycleAnswers):
    refusal_status = 402  # 2.1.358 answers 400 and 403 by trying other models, and 429 by waiting
