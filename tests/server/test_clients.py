"""Real clients, each changed only in its base URL, complete a streamed round trip through a tool.

The test model was not trained for tools, so `tool_choice` forces the call and then the answer.
"""

import asyncio
import json
import subprocess
from pathlib import Path
from typing import Literal

import agents
import openai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool as langchain_tool
from langchain_openai import ChatOpenAI
from wire import CITIES, QUESTION, WEATHER, forced, tool

FORECAST = "Sunny, 17 degrees."


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    """Traces would go to the hosted services."""
    agents.set_tracing_disabled(True)
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")


@pytest.fixture
def weather():
    """A tool's function, and the cities that it was called for."""
    asked = []

    def get_weather(city: Literal["Lisbon", "Porto"]) -> str:
        """The weather in a city."""
        asked.append(city)
        return FORECAST

    return get_weather, asked


def test_openai_python(server):
    def stream(messages, **options):
        with server.client.chat.completions.stream(
            model=server.model, messages=messages, temperature=0, **options
        ) as events:
            return events.get_final_completion().choices[0]

    strict = WEATHER | {"strict": True}
    first = stream(QUESTION, **forced(strict))
    [call] = first.message.tool_calls
    assert first.finish_reason == "tool_calls" and call.function.parsed_arguments["city"] in CITIES
    history = [*QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": FORECAST}]
    answer = server.client.chat.completions.create(
        model=server.model,
        messages=history,
        tools=[tool(strict)],
        tool_choice="none",
        max_tokens=12,
        stream=True,
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in answer)


def test_openai_node(server):
    script = Path(__file__).parent.parent / "node/round-trip.js"
    run = subprocess.run(
        ["node", script, server.base_url, server.model], capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stderr
    results = json.loads(run.stdout)
    assert set(results) == {"chat", "responses"}
    for result in results.values():
        assert result["city"] in CITIES and result["answer"]


@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_openai_agents_sdk(server, weather, api):
    get_weather, asked = weather

    class AnswerNext(agents.AgentHooks):
        async def on_tool_end(self, context, agent, tool, result):
            agent.model_settings = agents.ModelSettings(tool_choice="none", temperature=0, max_tokens=100)

    async def run():
        async with openai.AsyncOpenAI(base_url=server.base_url, api_key="unused", max_retries=0) as client:
            agent = agents.Agent(
                name="Forecaster",
                hooks=AnswerNext(),
                reset_tool_choice=False,
                instructions="Answer in one sentence.",
                model=api(server.model, client),
                tools=[agents.function_tool(get_weather)],
                model_settings=agents.ModelSettings(tool_choice="get_weather", temperature=0, max_tokens=100),
            )
            result = agents.Runner.run_streamed(agent, QUESTION[0]["content"])
            return [event async for event in result.stream_events()], result

    events, result = asyncio.run(run())
    steps = [event.name for event in events if event.type == "run_item_stream_event"]
    assert steps == ["tool_called", "tool_output", "message_output_created"]
    assert asked[0] in CITIES and result.final_output


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(server, weather, use_responses_api):
    get_weather, asked = weather
    forecast = langchain_tool(get_weather)
    options = {"temperature": 0, "stream_usage": True, "use_responses_api": use_responses_api}

    def stream(messages, tool_choice, max_tokens):
        model = ChatOpenAI(
            base_url=server.base_url, api_key="unused", model=server.model, max_tokens=max_tokens, **options
        )
        first, *rest = model.bind_tools([forecast], tool_choice=tool_choice).stream(messages)
        return sum(rest, first)

    question = HumanMessage(QUESTION[0]["content"])
    first = stream([question], "get_weather", 60)
    [call] = first.tool_calls
    answer = stream([question, first, forecast.invoke(call)], "none", 12)
    assert asked[0] in CITIES and answer.text
    assert (
        answer.usage_metadata["input_tokens"] > stream([question], "none", 1).usage_metadata["input_tokens"]
    )
