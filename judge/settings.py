"""A judge's settings, and those of any service that is reached over HTTP."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator

OPENROUTER = "https://openrouter.ai/api/v1"
TYPESAFE = "https://api.typesafe.ai/v1"

Positive = Annotated[float, Field(gt=0)]
Price = Annotated[float, Field(ge=0)]


class Table(BaseModel):
    """Of settings, in which a key that is not known is a mistake."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ServiceSettings(Table):
    url: str | None = None  # Ends in /v1
    concurrency: Annotated[int, Field(ge=1)] = 32
    requests_per_second: Positive | None = None
    timeout: Positive = 60.0  # Seconds for one attempt
    retries: Annotated[int, Field(ge=0)] = 5
    max_cost: Positive | None = None  # US dollars
    input_price: Price | None = None  # Dollars for a million tokens, where the service reports no cost
    output_price: Price | None = None
    extra_body: dict[str, JsonValue] = {}  # Added to every request

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        # The address is recorded in caches and run folders, so it may hold no secret; nor is it repeated here.
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("must hold no password or query. Put the key in the environment variable GRPO_API_KEY")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must start with http:// or https:// and name a host")
        if not re.search(r"/v\d\w*(/openai)?/*$", parts.path):
            raise ValueError("must end in /v1, as in http://127.0.0.1:8000/v1, or as Gemini's does in /v1beta/openai")
        return url.rstrip("/")


class Example(Table):
    state: JsonValue
    answer: bool | int | str
    question: str | None = None  # If there are several


class JudgeSettings(ServiceSettings):
    spec: str
    cache: Path | None = None
    orders: Annotated[int, Field(ge=1)] | None = None  # Rotations of the options: 4 for local:, 2 for chat:
    mode: Literal["auto", "logprobs", "schema"] = "auto"  # How chat: reads an answer
    cpu_bf16: bool = False  # For local:, on a CPU that has the instructions
    max_failure_rate: Annotated[float, Field(gt=0, le=1)] = 0.5
    guidelines: Annotated[str, Field(max_length=20_000)] = ""
    examples: Annotated[tuple[Example, ...], Field(max_length=100)] = ()

    @field_validator("spec")
    @classmethod
    def _check_spec(cls, spec: str) -> str:
        kind, _, model = spec.partition(":")
        names_a_model = kind in ("local", "student", "systemone", "chat") and model
        if not (names_a_model or kind == "replay" or spec == "mock" or re.fullmatch(r".+\.py:\w+", spec)):
            specs = "local:MODEL, student:FOLDER, systemone:MODEL, chat:MODEL, file.py:name, mock or replay"
            raise ValueError(f"{spec!r} is not a judge. Write {specs}")
        return spec


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
