"""Reading a row as a prompt and its answers, whichever layout it has: columns, Alpaca, SQuAD or chat messages."""

from collections.abc import Sequence
from itertools import groupby

from patchkit.data.conversations import Turn, has_messages, read_messages
from patchkit.data.lists import REPLY_COLUMNS, read_list
from patchkit.data.rows import MissingField, Row
from patchkit.data.squad import UnanswerableQuestion, read_squad_answers

PROMPT_FIELDS = ("instruction", "question", "prompt", "input", "context")
ANSWER_FIELDS = ("answer", "correct")
_QUESTION_FIELDS = ("question", "prompt")
_COMPOUND_PROMPT_FIELDS = frozenset({"instruction", "context", "input", "messages", "turns", "text"})


def find_conversation(row: Row) -> str | None:
    """Return the field that holds a whole conversation, unless the row has a prompt and an answer of its own."""
    if "text" in row.values and has_messages(row, "text"):
        return "text"
    field = row.find_field("messages", "turns")
    if field and row.find_field(*PROMPT_FIELDS):
        # Beside a prompt, a column named conversation or turns may hold an identifier or a count.
        return field if has_messages(row, field) and not row.find_field(*ANSWER_FIELDS) else None
    return field


def read_turns(row: Row, question_fields: Sequence[str] = _QUESTION_FIELDS) -> list[Turn]:
    """Return the row as a conversation. The last turn of a prompt and its answer is the whole first answer."""
    turns = [("system", row.read_text("system"))] if "system" in row.values else []
    field = find_conversation(row)
    if field:
        return turns + read_messages(row, field)
    turns += _read_prompt_turns(row, question_fields, include_context=True)
    field = row.find_field(*ANSWER_FIELDS)
    if field and has_messages(row, field):
        replies = read_messages(row, field)
        return turns + replies[len(turns) :] if replies[: len(turns)] == turns else turns + replies
    try:
        return [*turns, ("assistant", _read_first_answer(row))]
    except UnanswerableQuestion:
        return turns


def read_dialogue_turns(row: Row) -> tuple[str, ...]:
    """Return the turns of two speakers who alternate."""
    prompt_fields = [field for field in PROMPT_FIELDS if field in row.values]
    field = row.find_field("turns", "text")
    if field is None and len(prompt_fields) == 1 and "instruction" not in prompt_fields and not find_conversation(row):
        field = prompt_fields[0]  # A prompt can list the earlier turns.
    has_answer = row.answer_key or row.find_field(*ANSWER_FIELDS)
    if field and not has_messages(row, field):
        turns = read_list(row, field)
        return (*turns, _read_first_answer(row)) if has_answer else turns
    if read_squad_answers(row) == ():
        raise UnanswerableQuestion
    runs = groupby(_drop_system_turns(row, read_turns(row, ("prompt", "question"))), key=lambda turn: turn[0])
    return tuple("\n".join(content for _, content in run) for _, run in runs)


def _read_first_answer(row: Row) -> str:
    """Return one answer, never split at `|`."""
    first_answer, *other_answers = read_answers(row, split_pipes=False)
    if other_answers:
        column = row.get_column_name(row.require_field(*ANSWER_FIELDS))
        if column in REPLY_COLUMNS:
            raise ValueError(f"{column} lists several replies. Give each a record of its own")
        row.context.report.ignored_content["answers after the first"] += len(other_answers)
    return first_answer


def read_prompt(row: Row, question_fields: Sequence[str] = _QUESTION_FIELDS, *, include_context: bool = True) -> str:
    """Return what precedes the answer. Earlier turns of a conversation are included, a line each."""
    field = _find_only_prompt(row, question_fields)
    if field:
        return row.read_text(field)
    field = find_conversation(row)
    if field is None and not row.find_field(*PROMPT_FIELDS) and has_messages(row, "correct"):
        field = "correct"  # Preference data that repeats the prompt in `chosen` and `rejected`.
    if field:
        turns = read_messages(row, field)
        while turns and turns[-1][0] == "assistant":
            turns.pop()
    else:
        turns = _read_prompt_turns(row, question_fields, include_context)
    prompt = "\n".join([content for _, content in _drop_system_turns(row, turns)])
    if not prompt:
        raise ValueError("the conversation has no user turn")
    return prompt


def read_answers(row: Row, fields: Sequence[str] = ANSWER_FIELDS, *, split_pipes: bool = True) -> tuple[str, ...]:
    """Return the answers, of which there is at least one."""
    if row.answer_key:
        row.mark_read(row.answer_key.field)
        return (row.answer_key.options[row.answer_key.index],)
    squad_answers = read_squad_answers(row)
    if squad_answers is not None:
        if not squad_answers:
            raise UnanswerableQuestion
        return squad_answers
    field = row.find_field(*fields)
    if field:
        answers = read_replies(row, field, split_pipes=split_pipes)
    else:
        field = find_conversation(row)
        answers = (_read_final_reply(row, field),) if field else ()
    if not answers:
        raise MissingField(fields[0])
    return answers


def read_replies(row: Row, field: str, *, split_pipes: bool = True) -> tuple[str, ...]:
    """Return the values of `field` or, if it holds messages, the final reply."""
    if has_messages(row, field):
        return (_read_final_reply(row, field),)
    return read_list(row, field, split_pipes=split_pipes)


def _drop_system_turns(row: Row, turns: list[Turn]) -> list[Turn]:
    """For record kinds that have no system role."""
    other_turns = [turn for turn in turns if turn[0] != "system"]
    if len(other_turns) < len(turns):
        row.context.report.ignored_content["system turns"] += len(turns) - len(other_turns)
    return other_turns


def _find_only_prompt(row: Row, question_fields: Sequence[str]) -> str | None:
    """Return the field that holds the whole prompt as plain text. Most rows have one."""
    if not _COMPOUND_PROMPT_FIELDS.isdisjoint(row.values):
        return None
    field = row.find_field(*question_fields)
    return None if field is None or has_messages(row, field) else field


def _read_final_reply(row: Row, field: str) -> str:
    turns = read_messages(row, field)
    replies: list[str] = []
    while turns and turns[-1][0] == "assistant":
        replies.insert(0, turns.pop()[1])
    if not replies:
        raise ValueError(f"{field} must end with a turn of the assistant, which is the answer")
    return "\n".join(replies)


def _read_prompt_turns(row: Row, question_fields: Sequence[str], include_context: bool) -> list[Turn]:
    """Join an instruction, a context, a question and an input with newlines, as LLaMA-Factory does for Alpaca."""
    only_field = _find_only_prompt(row, question_fields)
    if only_field:
        return [("user", row.read_text(only_field))]
    question_field = row.find_field(*question_fields)
    fields = [field for field in ("instruction", "context", question_field, "input") if field and field in row.values]
    if not fields:
        raise MissingField(question_fields[0])
    if has_messages(row, fields[-1]):
        return read_messages(row, fields[-1])
    turns: list[Turn] = []
    if "instruction" in fields:
        if "output" in map(row.get_column_name, ANSWER_FIELDS):
            row.context.report.add_fact("Layout", "Alpaca")
        turns = _read_history(row)
    elif question_field == "question" and not include_context:
        fields = [field for field in fields if field != "context"]
    return [*turns, ("user", "\n".join(dict.fromkeys(map(row.read_text, fields))))]


def _read_history(row: Row) -> list[Turn]:
    """Alpaca's `history` lists earlier [instruction, reply] pairs."""
    if "history" not in row.values:
        return []
    history = row.peek_structure("history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError("history must be a list of [instruction, reply] pairs")
    row.mark_read("history")
    return [
        (role, row.format_value(content, "history"))
        for pair in history
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
