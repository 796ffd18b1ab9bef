"""A private certificate for test servers on loopback."""

import ssl
import subprocess


def server_context(folder):
    """Leaves the certificate that clients must trust in `folder`, as certificate.pem."""
    command = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out certificate.pem"
    command += " -subj /CN=mock -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "certificate.pem", folder / "key.pem")
    return context
