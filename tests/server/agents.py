"""Run in the voice frameworks' environment: `agents.py FRAMEWORK URL FILE` prints what that hears in 24 kHz PCM."""

import asyncio
import json
import sys
from pathlib import Path

FRAME = 2400


async def frames(content):
    for first in range(0, len(content), FRAME):
        yield content[first : first + FRAME]
        await asyncio.sleep(FRAME / 48_000)


async def pipecat(url, content, texts):
    from pipecat.frames import frames as kinds
    from pipecat.pipeline.pipeline import Pipeline
    from pipecat.pipeline.runner import PipelineRunner
    from pipecat.pipeline.task import PipelineParams, PipelineTask
    from pipecat.processors.frame_processor import FrameProcessor
    from pipecat.services.openai.stt import OpenAIRealtimeSTTService

    class Listener(FrameProcessor):
        async def process_frame(self, frame, direction):
            await super().process_frame(frame, direction)
            if isinstance(frame, kinds.TranscriptionFrame | kinds.InterimTranscriptionFrame):
                texts[type(frame) is kinds.TranscriptionFrame].append(frame.text)
            await self.push_frame(frame, direction)

    service = OpenAIRealtimeSTTService(api_key="dummy", base_url=f"{url.replace('http', 'ws')}/v1/realtime")
    task = PipelineTask(Pipeline([service, Listener()]), params=PipelineParams(audio_in_sample_rate=24_000))
    running = asyncio.ensure_future(PipelineRunner(handle_sigint=False).run(task))
    await asyncio.sleep(2)
    async for frame in frames(content):
        await task.queue_frame(kinds.InputAudioRawFrame(frame, 24_000, 1))
    await task.queue_frame(kinds.VADUserStoppedSpeakingFrame())
    while not texts[True]:
        await asyncio.sleep(0.1)
    await task.cancel()
    await running


async def livekit(url, content, texts):
    from livekit import rtc
    from livekit.agents import stt, utils
    from livekit.plugins import openai

    async def listen():
        async for event in stream:
            if event.alternatives:
                texts[event.type == stt.SpeechEventType.FINAL_TRANSCRIPT].append(event.alternatives[0].text)

    async with utils.http_context.open():
        stream = openai.STT(base_url=f"{url}/v1", api_key="dummy", use_realtime=True).stream()
        listening = asyncio.ensure_future(listen())
        async for frame in frames(content + bytes(8 * 48_000)):  # Its short pauses make several turns.
            stream.push_frame(rtc.AudioFrame(frame, 24_000, 1, len(frame) // 2))
        assert listening.cancel()
        await stream.aclose()


if __name__ == "__main__":
    heard = [], []
    talk = {"pipecat": pipecat, "livekit": livekit}[sys.argv[1]](sys.argv[2], Path(sys.argv[3]).read_bytes(), heard)
    asyncio.run(asyncio.wait_for(talk, 90))
    print(json.dumps(heard))
