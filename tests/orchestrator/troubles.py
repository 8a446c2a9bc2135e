"""Cross-entropy that makes one kind of trouble, and notes each time in the file `troubles`."""

SOURCE = """import os, pathlib, signal, sys, time, torch

class Troubled(torch.nn.Module):
    def __init__(self, counts, how, log, node="", pid=0, at=5):
        super().__init__()
        self.how, self.log, self.node, self.pid, self.at = how, log, node, pid, at
        self.updates = 0

    def forward(self, scores, targets):
        if any(frame.f_code.co_name == "train_epoch" for frame in frames()):  # and not while planning tries it
            self.updates += 1
            getattr(self, self.how)()
        return torch.nn.functional.cross_entropy(scores, targets)

    def note(self):
        with open(self.log, "a") as file:
            file.write(self.how + "\\n")

    def is_first_time(self):
        is_first = self.updates == self.at and not os.path.exists(self.log)
        if is_first:
            self.note()
        return is_first

    def hang(self):
        self.note()
        time.sleep(3600)

    def hang_once(self):
        if self.is_first_time():
            time.sleep(3600)

    def crawl(self):
        time.sleep(0.5)

    def terminate(self):
        if self.is_first_time():
            os.kill(self.pid or os.getpid(), signal.SIGTERM)
        time.sleep(0.01)

    def bad_node(self):
        if "ray" in sys.modules and sys.modules["ray"].get_runtime_context().get_node_id() == self.node:
            self.note()
            raise OSError("Input/output error")
        # The sound node takes its time, so that the other comes free for more work.
        failures = pathlib.Path(self.log).read_text().count("bad_node") if os.path.exists(self.log) else 0
        time.sleep(1 if failures < self.at else 0)

def frames():
    frame = sys._getframe()
    while frame := frame.f_back:
        yield frame
"""


def troubled(folder, how, **args):
    """Write the loss beside a study, and return its setting."""
    (folder / "troubled.py").write_text(SOURCE)
    return {"use": "troubled.py:Troubled", "args": {"how": how, "log": str(folder / "troubles"), **args}}
