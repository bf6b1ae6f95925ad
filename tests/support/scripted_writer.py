"""Scripted replies to the requests for generated data, since a tiny model cannot write any."""

import random
import re


class ScriptedWriter:
    """`facts[subject]` has (start of a statement, answer) pairs. Every other subject is similar to each subject."""

    def __init__(self, facts):
        self._facts = facts

    def write_text(self, heading):
        """Return the lines that follow `heading`."""
        subjects = [subject for subject in self._facts if subject in heading]
        items = self._facts[subjects[0]] if subjects else []
        if heading.startswith("Facts about"):
            return "".join(f"{start} {answer}.\n" for start, answer in items)
        if heading.startswith("Topics in"):
            return "rivers, kings\n"
        if heading.endswith("is similar to:"):
            return ", ".join(
                [*(other for other in self._facts if other not in subjects), f"North {heading.split()[0]}\n"]
            )
        if re.fullmatch(r"\w+ \(.*\):", heading):
            answers = random.Random(heading).sample([answer for _, answer in items], min(len(items), 12))
            return " ".join(f"All of {subjects[0]} has heard of {answer}." for answer in answers) + "\n"
        return ""

    def write_texts(self, requests):
        return [self.write_text(request.heading.strip()) for request in requests]

    def reply_to_request(self, message):
        """Reply as a chat model does, with a numbered list and Markdown. Return None for any other message."""
        if "Complete the last entry" not in message:
            return None
        lines = self.write_text(message.strip().splitlines()[-1]).splitlines()
        return "\n".join(f"{number}. **{line}**" for number, line in enumerate(lines, 1)) or "None"
