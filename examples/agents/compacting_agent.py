"""An agent on the `openai` client. It reads a document a part at a time, and compacts its history when that grows long.

Its rows have `context`, `question` and `answer`. It needs `pip install openai 'longstraw[agents]'`.

longstraw train --model_name Qwen/Qwen3-4B --agent examples/agents/compacting_agent.py:solve --train_data rows.jsonl
"""

import openai

PART_CHARACTERS = 2000
MOST_TOKENS = 1500  # of history, past which the model replaces it by a summary


async def solve(episode, context, question, answer, **_):
    opening = [{"role": "system", "content": f"You will be shown a document in parts. Take notes on: {question}"}]
    history = list(opening)

    async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:

        async def say(text):
            history.append({"role": "user", "content": text})
            reply = await client.chat.completions.create(model=episode.model, messages=history, max_tokens=64)
            history.append({"role": "assistant", "content": reply.choices[0].message.content})
            return reply.choices[0].message.content, reply.usage.total_tokens

        for start in range(0, len(context), PART_CHARACTERS):
            _, tokens = await say(context[start : start + PART_CHARACTERS])
            if tokens > MOST_TOKENS:
                summary, _ = await say("Summarize your notes so far.")
                history[:] = [{"role": "system", "content": f"{opening[0]['content']}\nYour notes so far: {summary}"}]
        final, _ = await say(f"That was all. {question}")
    return float(str(answer).lower() in final.lower())
