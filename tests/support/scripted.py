"""A real server on loopback, in this process, whose models are made to say what a test wants."""

import socket
import threading
from collections import deque
from contextlib import contextmanager

import uvicorn

from qcandle.server.app import create_app
from qcandle.server.settings import Settings
from support.replies import wanting


class Script:
    """Each request takes the next text. Without one, the model says what its random weights like."""

    def __init__(self, model):
        self.texts = deque()
        self.prompts = []
        self.options = []
        self.port = 0
        each_request = model._each_request

        def scripted(prompts, options, *rest):
            self.options.append(options)
            if self.texts:
                text = self.texts.popleft()
                options = options | {"logits_processor": text if callable(text) else wanting(model, text)}
            for request in each_request(prompts, options, *rest):
                self.prompts.append(model.tokenizer.decode(request.answer.prompt, special=True))
                yield request

        model._each_request = scripted

    @property
    def address(self):
        return f"http://127.0.0.1:{self.port}"

    def will_say(self, *texts):
        self.texts = deque(texts)


@contextmanager
def scripted_server(model, **settings):
    script = Script(model)
    app = create_app({"talker": model}, Settings(**settings))
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        script.port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield script
        finally:
            server.should_exit = True
            thread.join(30)
