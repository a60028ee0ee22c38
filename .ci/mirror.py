"""Serve the directory of real data in place of the public addresses of `datasets`.

`python .ci/mirror.py COMMAND...` runs a command with every loader pointed at this server and at
an empty cache. STORM_JAX_DATA names the directory.
"""

import gzip
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

_K562_NAME = "demo_{}rna_reconstructedmolecules.csv"


def list_published_files(data_directory):
    """Our copy of each public file, by the last part of its address."""
    return {path.name: path for path in data_directory.glob("downloads/**/*.*")} | {
        "sars.tsv.gz": data_directory / "layouts/grandslam_calu3.tsv.gz",
        "Human_TF_targets.txt": data_directory / "regulators/cshmm_human_targets.txt",
        "treutlein2014": data_directory / "timecourse/lung.tsv",  # A third of the published genes.
        _K562_NAME.format("new"): data_directory / "layouts/nascseq2_demo_new.csv.gz",
        _K562_NAME.format("old"): data_directory / "layouts/nascseq2_demo_old.csv.gz",
    }


@contextmanager
def serve_files(files):
    """Yield the address of a local server of `files`, a mapping from names to paths."""

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(files.get(path.lstrip("/"), ""))

        def do_GET(self):
            """A copy that we keep compressed is served as it was published."""
            file = self.translate_path(self.path)
            if not file.endswith(".gz") or self.path.endswith(".gz"):
                return super().do_GET()
            content = gzip.decompress(Path(file).read_bytes())
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


if __name__ == "__main__":
    files = list_published_files(Path(os.environ["STORM_JAX_DATA"]))
    with serve_files(files) as url, tempfile.TemporaryDirectory() as cache:
        settings = {"STORM_JAX_MIRROR": url, "STORM_JAX_CACHE": cache}
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | settings))
