"""An editor's side of the protocol, talking to a real `probe lsp` process."""

import json
import queue
import subprocess
import sys
import threading
import time

REFRESHING = {"inlayHint": {"refreshSupport": True}, "codeLens": {"refreshSupport": True}}


def refuse_constant(name):
    raise ValueError(f"{name} is not JSON")


def at(line, character):
    return {"line": line, "character": character}


class Editor:
    def __init__(self, root, settings=None, encoding="utf-16", python_options=()):
        command = [sys.executable, *python_options, "-m", "probe_lsp", "lsp"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        self.diagnostics, self.messages, self.asked, self.status, self.log = {}, [], [], None, []
        self.progress = []
        self.choose = lambda actions: None
        self._inbox, self._answers, self._last_id, self._version = queue.Queue(), {}, 0, 0
        threading.Thread(target=self._listen, daemon=True).start()
        self._logger = threading.Thread(target=lambda: self.log.extend(map(bytes.decode, self.process.stderr)))
        self._logger.start()
        capabilities = {"general": {"positionEncodings": [encoding]}, "workspace": REFRESHING}
        capabilities["window"] = {"workDoneProgress": True}
        root = root and root.as_uri()
        self.request("initialize", capabilities=capabilities, rootUri=root, initializationOptions=settings)
        self.notify("initialized")

    def close(self):
        try:
            self.request("shutdown")
            self.notify("exit")
            return self.process.wait(30)
        finally:
            self.process.kill()
            self._logger.join()

    def notify(self, method, **params):
        self._send(method=method, params=params)

    def request(self, method, **params):
        self._last_id += 1
        self._send(id=self._last_id, method=method, params=params if method != "shutdown" else None)
        self.until(lambda: self._last_id in self._answers)
        answer = self._answers.pop(self._last_id)
        assert "error" not in answer, answer
        return answer["result"]

    def until(self, condition, seconds=30):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, (self.diagnostics, self.messages, self.status, "".join(self.log))
            try:
                self._receive(self._inbox.get(timeout=0.05))
            except queue.Empty:
                assert self.process.poll() is None, "".join(self.log)
        return result

    def settle(self):
        """Return once the server has dealt with all that it was sent."""
        self.request("probe/findings")

    def open(self, path):
        document = {"uri": path.as_uri(), "languageId": "python", "version": 0, "text": path.read_bytes().decode()}
        self.notify("textDocument/didOpen", textDocument=document)

    def edit(self, path, text, start=None, end=None):
        self._version += 1
        change = {"text": text} | ({"range": {"start": start, "end": end or start}} if start else {})
        document = {"uri": path.as_uri(), "version": self._version}
        self.notify("textDocument/didChange", textDocument=document, contentChanges=[change])
        self.settle()

    def squiggles(self, path):
        return self.diagnostics.get(path.as_uri(), [])

    def ask(self, feature, path, **params):
        return self.request(f"textDocument/{feature}", textDocument={"uri": path.as_uri()}, **params)

    def hints(self, path):
        hints = self.ask("inlayHint", path, range={"start": at(0, 0), "end": at(100_000, 0)})
        return {hint["position"]["line"]: hint["label"].removeprefix("→ ") for hint in hints}

    def hover(self, path, line, character):
        found = self.ask("hover", path, position=at(line, character))
        return found and found["contents"]["value"]

    def command(self, name, *arguments):
        return self.request("workspace/executeCommand", command=name, arguments=arguments)

    def _send(self, **message):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self.process.stdin.flush()

    def _listen(self):
        stream = self.process.stdout
        while header := stream.readline():
            while stream.readline().strip():
                pass
            self._inbox.put(stream.read(int(header.partition(b":")[2])))

    def _receive(self, body):
        message = json.loads(body, parse_constant=refuse_constant)
        method, params = message.get("method"), message.get("params")
        if method is None:
            self._answers[message["id"]] = message
        elif method == "textDocument/publishDiagnostics":
            self.diagnostics[params["uri"]] = params["diagnostics"]
        elif method == "window/showMessage":
            self.messages.append(params["message"])
        elif method == "$/progress":
            self.progress.append(params["value"])
        elif method == "probe/status":
            self.status = params["run"]
        elif "id" in message:
            self.asked.append((method, params))
            answers = {"window/showDocument": {"success": True}}
            result = self.choose(params["actions"]) if method == "window/showMessageRequest" else answers.get(method)
            self._send(id=message["id"], result=result)
