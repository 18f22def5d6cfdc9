"""moto's S3 on loopback, with dummy keys and no metadata lookups. It can be slow, refuse a key, or go away."""

import logging
import os
import threading
import time
import uuid

import fsspec

SECRET = "dummy-secret-0123"


class S3:
    def __enter__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        self.environment = {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "2",
            "NO_PROXY": "127.0.0.1",
        }
        return self

    def __exit__(self, *_):
        self._server.shutdown()

    def reset(self, monkeypatch):
        """With a new bucket, at `url`."""
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        fsspec.get_filesystem_class("s3").clear_instance_cache()  # One may still point to another folder's server.
        self.delay, self.requests, self.fault = 0, [], lambda method, path: None
        self.files, self.url = fsspec.filesystem("s3", use_listings_cache=False), f"s3://b{uuid.uuid4().hex}"
        self.files.mkdir(self.url)

    def put(self, folder, name):
        files = [path for path in folder.rglob("*") if path.is_file()]
        self.files.pipe({f"{self.url}/{name}/{path.relative_to(folder)}": path.read_bytes() for path in files})
        self.requests.clear()
        return f"{self.url}/{name}"

    def downloads(self, ending):
        return sorted(
            path.rpartition("/")[2] for method, path in self.requests if method == "GET" and path.endswith(ending)
        )

    def __call__(self, request, start):
        self.requests.append(pair := (request["REQUEST_METHOD"], request["PATH_INFO"]))
        time.sleep(self.delay)
        if not (fault := self.fault(*pair)):
            return self._app(request, start)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        start(fault[0], [("Content-Type", "application/xml")])
        body = f"<Error><Code>{fault[1]}</Code><Message>{fault[1]}</Message></Error>"
        return [] if pair[0] == "HEAD" else [body.encode()]
