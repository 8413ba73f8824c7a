"""An agent that calls a tool and then gives a typed result, over each of the three APIs."""

import asyncio
from pathlib import Path

import pytest
from pydantic import BaseModel
from support.formats import CALLING
from support.packages import imported
from support.serving import KEY

RESULT = (
    'Now I know.\n</think>\n\n<tool_call>\n<function=final_result>\n<parameter=tags>\n["wet"]\n</parameter>\n'
    "<parameter=log>\n/tmp/a b\n</parameter>\n<parameter=version>\n3.10\n</parameter>\n</function>\n</tool_call>"
)


class Forecast(BaseModel):
    tags: set[str]
    log: Path
    version: str


def model_for(api, address):
    if api == "messages":
        provider = imported("pydantic_ai.providers.anthropic").AnthropicProvider(base_url=address, api_key=KEY)
        return imported("pydantic_ai.models.anthropic").AnthropicModel("talker", provider=provider)
    provider = imported("pydantic_ai.providers.openai").OpenAIProvider(base_url=f"{address}/v1", api_key=KEY)
    models = imported("pydantic_ai.models.openai")
    return (models.OpenAIChatModel if api == "chat" else models.OpenAIResponsesModel)("talker", provider=provider)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_an_agent(server, api, is_streamed):
    agent = imported("pydantic_ai").Agent(model_for(api, server.address), output_type=Forecast, retries=0)
    asked = []

    @agent.tool_plain
    def weather(city: str, days: int) -> str:
        """The forecast."""
        asked.append((city, days))
        return "rain"

    async def run():
        if not is_streamed:
            return (await agent.run("Is it wet?")).output
        async with agent.run_stream("Is it wet?") as result:
            return await result.get_output()

    server.will_say(CALLING.replace("One moment.\n\n", ""), RESULT)
    assert asyncio.run(run()) == Forecast(tags={"wet"}, log=Path("/tmp/a b"), version="3.10")
    assert asked == [("São Paulo", 2)]
    assert "<think>\nI should look.\n</think>" in server.prompts[-1]
    assert "<|im_start|>tool\nrain" in server.prompts[-1]
