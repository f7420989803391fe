"""Credentials and rows' text, kept out of manifests, messages and logs."""

import re

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{0,30}://"
# The first form is a password that holds an unescaped `/`, `?` or `#`, as S3's secret keys do. In a web
# address, a port and a path with an `@` are not one.
_PORT = r"(?:(?<=http://)|(?<=https://))[^/?#:]*:\d*(?:[/?#]|$)"
_USER = re.compile(rf"(?<=://)(?:(?!{_PORT})[^/?#:\[]*:.*@|[^/?#]*@)", re.IGNORECASE)
# In a bucket or a folder, `?` is a wildcard unless NAME= follows. The options of hf:// are ours, and hold no secret.
_WILDCARD = r"(?:s3|gs|az|file)://(?![^?]*\?[\w.%-]+=)"
_HUB_OPTIONS = r"hf://[^?]*\?(?:(?:config|split|revision)=[^&?]*(?:&|$))*$"
_QUERY = re.compile(rf"(?<![a-z0-9])(?!{_WILDCARD}|{_HUB_OPTIONS})({_SCHEME}[^?]*\?).*", re.IGNORECASE | re.DOTALL)
_IN_TEXT = re.compile(rf"""{_SCHEME}[^\s"<>]*[^\s"<>'.,:;)\]\\]""")
# In a connection string of Azure's. Kubernetes fills in `$(NAME)`, which is no key itself.
_AZURE_KEY = re.compile(r"""\b((?:AccountKey|SharedAccessSignature)=)(?!\$\()[^\s;"']+""", re.IGNORECASE)
_SLICE_VALUE = re.compile(r"(In the slice [^=]*=).*(?=: )", re.DOTALL)


def without_slice_value(reason: str) -> str:
    """A gate's reason may name a slice, whose value is a row's text."""
    return _SLICE_VALUE.sub(r"\1", reason)


def redact_uri(uri: str) -> str:
    """A URI without its credentials: the user and password, and the query, where signatures go."""
    return _QUERY.sub(r"\1***", _USER.sub("***@", uri)) if re.match(_SCHEME, uri) else uri


def redact(text: str) -> str:
    """A text with the credentials taken out of every address and connection string in it."""
    return _AZURE_KEY.sub(r"\1***", _IN_TEXT.sub(lambda address: redact_uri(address[0]), text))
