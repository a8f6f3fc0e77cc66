"""The exported tools, as a server that `verifiers` starts."""

import inspect
from typing import Any

import verifiers.v1 as vf

from .shared import SETTINGS, code


class Tools(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = None  # The verifiers know the tools by their bare names.

    def register(self, mcp: Any) -> None:
        for tool in map(code.load, SETTINGS["tools"]):
            mcp.add_tool(tool, name=tool.__name__, description=inspect.getdoc(tool))


if __name__ == "__main__":
    Tools.run()
