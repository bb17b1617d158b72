import asyncio

from ...tokenizer import DetokenizeState, Tokenizer


class RequestHandlePool:
    def __init__(self, engine, size):
        self.handles, self.pool = [engine.create_instance() for _ in range(size)], asyncio.Queue()
        for handle in self.handles:
            self.pool.put_nowait(handle)

    async def get(self):
        return await self.pool.get()

    def put(self, handle):
        self.pool.put_nowait(handle)

    def clear(self):
        self.handles = []


async def generate(pool, tokens):
    """The calls that the real AsyncEngine.generate makes, in its order."""
    handle = await pool.get()
    sequence, ids, state = handle.send(tokens), [1, 2, 3], DetokenizeState(3)
    try:
        while len(ids) < 3 + tokens:
            ids += await handle.async_recv(sequence)
            text, state = Tokenizer().detokenize_incrementally(ids, state)
            yield text
    finally:
        handle.end(sequence)
        pool.put(handle)
