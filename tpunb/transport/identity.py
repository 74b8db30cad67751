"""A connection's secret: one TLS certificate with its key, which all of the connection's processes hold.

Both ends of a socket present this certificate and trust no other. So a process without the key can neither call nor
listen, and can't read or change what passes between two others. The identity reaches the cluster through Ray.
"""

from __future__ import annotations

import datetime
import functools
import ssl
import tempfile
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Identity:
    pem: bytes = field(repr=False)

    @classmethod
    def create(cls) -> Identity:
        # Imported here because only the notebook's machine needs it. The `ssl` module can't make certificates.
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tpunb")])
        # It is valid for as long as the connection lasts, whatever the hosts' clocks say.
        first_day, last_day = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 1, 1)
        builder = x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), first_day, last_day
        )
        certificate = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
        secret = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        return cls(certificate + secret)

    @functools.cached_property
    def caller(self) -> ssl.SSLContext:
        return self._context(ssl.PROTOCOL_TLS_CLIENT)

    @functools.cached_property
    def listener(self) -> ssl.SSLContext:
        context = self._context(ssl.PROTOCOL_TLS_SERVER)
        context.num_tickets = 0  # sessions are never resumed
        return context

    def _context(self, role: int) -> ssl.SSLContext:
        context = ssl.SSLContext(role)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False  # the certificate stands for the connection, not for a machine
        context.verify_mode = ssl.CERT_REQUIRED
        with tempfile.NamedTemporaryFile(buffering=0) as file:  # `ssl` reads keys only from files; this one is private
            file.write(self.pem)
            context.load_cert_chain(file.name)
            context.load_verify_locations(file.name)
        return context

    def __reduce__(self) -> tuple[type[Identity], tuple[bytes]]:
        return Identity, (self.pem,)  # without the cached contexts, which can't be pickled
