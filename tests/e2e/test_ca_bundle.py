"""A machine that keeps its CA bundle elsewhere than libcurl expects, as where a wheel is installed."""

import os
import ssl
import subprocess

import pytest
from harness import UPDRAFT
from mock_hub import Hub, running

# Runs a command with the folder $0 for /etc/ssl, which no other process sees.
WITH_OTHER_ETC = [
    "unshare",
    "--map-root-user",
    "--mount",
    "sh",
    "-c",
    'mount --bind "$0" /etc/ssl && exec "$@"',
]


def test_the_systems_bundle_is_found(tmp_path):
    etc = tmp_path / "etc"
    etc.mkdir()
    if subprocess.run([*WITH_OTHER_ETC, etc, "true"], capture_output=True).returncode:
        pytest.skip("a mount namespace cannot be made here")
    if os.path.exists("/etc/pki/tls") or os.path.exists("/etc/pki/ca-trust"):
        pytest.skip("this system has a bundle outside /etc/ssl")
    request = "openssl req -x509 -subj /CN=hub -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    request += " -keyout key.pem -out cert.pem -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")

    with running(Hub("owner/model", context)) as hub:
        environment = {"PATH": os.environ["PATH"], "HF_HOME": tmp_path / "cache", "HF_ENDPOINT": hub.url}
        command = [*WITH_OTHER_ETC, etc, UPDRAFT, "generate", "owner/absent", "--prompt", "a"]

        def complaint():
            return subprocess.run(command, env=environment, capture_output=True, text=True).stderr

        assert "SSL_CERT_FILE" in complaint() and hub.requests == []
        (tmp_path / "cert.pem").rename(etc / "cert.pem")
        assert "SSL_CERT_FILE" not in complaint() and hub.requests
