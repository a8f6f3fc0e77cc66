"""A Modelfile for Ollama. Its templates are Go's, so ours is pieced together from what the chat template renders."""

import json
import re
from contextlib import suppress

from grpo.model.tokens import Text

_MARK = "a message that marks its place"


def modelfile(text: Text, weights: str) -> str:
    tokens = [text.tokenizer.decode([id_]) for id_ in text.all_stop_ids]
    stops = [f"PARAMETER stop {json.dumps(token, ensure_ascii=False)}" for token in tokens]
    # Greedy, as in evaluation. Ollama's own default would also penalise the repeats that JSON is made of.
    sampling = ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    # Ollama's default is a few thousand tokens, and it cuts a longer prompt without a word.
    context = [f"PARAMETER num_ctx {text.context}"] if text.context else []
    template = _template(text) if text.tokenizer.chat_template else "{{ .Prompt }}"
    return "\n".join([f"FROM {weights}", f'TEMPLATE """{template}"""', *stops, *sampling, *context, ""])


def _template(text: Text) -> str:
    def pieces(*roles: str) -> list[str]:
        """What the template puts before, between and after such messages, as Go's literals."""
        rendered = text.template.render(
            [{"role": role, "content": _MARK} for role in roles], add_generation_prompt=True
        )
        if text.encode("a")[0] == text.tokenizer.bos_token_id:  # Ollama then adds it too.
            rendered = rendered.removeprefix(text.tokenizer.bos_token)
        return [f"{{{{ {json.dumps(piece, ensure_ascii=False)} }}}}" for piece in re.split(_MARK, rendered)]

    opening, after_user, after_assistant, before_reply = pieces("user", "assistant", "user")
    with suppress(ValueError):  # Some templates have no system message.
        before_system, after_system, _ = pieces("system", "user")
        system = before_system + "{{ .System }}" + after_system
        opening = "{{ if .System }}" + system + "{{ else }}" + opening + "{{ end }}"
    is_last = "{{ if eq (len (slice $.Messages $i)) 1 }}"
    user = "{{ .Content }}" + is_last + before_reply + "{{ else }}" + after_user + "{{ end }}"
    assistant = "{{ .Content }}" + after_assistant
    turn = '{{ if eq .Role "user" }}' + user + '{{ else if eq .Role "assistant" }}' + assistant + "{{ end }}"
    return opening + "{{ range $i, $_ := .Messages }}" + turn + "{{ end }}"
