"""A stand-in for a TPU VM's metadata server. As a program, it serves the hosts of `tests.support.network`."""

import http.server


def attributes(worker, endpoints, **tpu_env):
    return {
        "accelerator-type": "v4-16",
        "instance-id": "my-tpu",
        "agent-worker-number": str(worker),
        "worker-network-endpoints": ",".join(f"unknown:unknown:{ip}" for ip in endpoints),
        "tpu-env": "".join(f"{key}: '{value}'\n" for key, value in ({"TOPOLOGY": "2x2x2"} | tpu_env).items()),
    }


def server(address, attributes_for):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.removeprefix("/computeMetadata/v1/instance/attributes/")
            value = attributes_for(self.client_address[0]).get(name)
            self.send_response(403 if self.headers["Metadata-Flavor"] != "Google" else 404 if value is None else 200)
            self.end_headers()
            self.wfile.write((value or "").encode())

        def log_message(self, *args):
            pass

    return http.server.ThreadingHTTPServer(address, Handler)


if __name__ == "__main__":
    hosts = ["10.77.0.1", "10.77.0.2"]
    server(("10.77.0.254", 80), lambda ip: attributes(hosts.index(ip), hosts) if ip in hosts else {}).serve_forever()
