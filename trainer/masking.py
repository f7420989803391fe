"""Credentials inside addresses, kept out of manifests, messages and logs."""

import re

# The second form is a password that holds an unescaped `/`, `?` or `#`, as S3's secret keys do. A port is not one.
_USER = re.compile(r"^([^/]*//)(?:[^/?#:\[]*:(?!\d*(?:[/?#]|$)).*@|[^/?#]*@)")
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{0,30}://"
_IN_TEXT = re.compile(rf"""{_SCHEME}[^\s"<>]*[^\s"<>'.,:;)\]\\]""")


def public(uri: str) -> str:
    """A URI without its credentials: the user and password, and a web address's query, where signatures go."""
    if not re.match(_SCHEME, uri):
        return uri
    uri = _USER.sub(r"\1***@", uri)
    return re.sub(r"\?.*", "?***", uri) if re.match("https?:", uri, re.IGNORECASE) else uri


def masked(text: str) -> str:
    """A text in which every address is public."""
    return _IN_TEXT.sub(lambda address: public(address[0]), text)
