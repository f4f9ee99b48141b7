"""Locations are strings: absolute local paths, or URLs. Only in HTTP URLs do `?`, `#` and `%` mean anything."""

import hashlib
import posixpath
import re
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

# These patterns suit both `re` and RE2, so that whole columns are cleaned by the same rules as single URLs.
URL = r"^[A-Za-z][A-Za-z0-9+.-]+(?:::[A-Za-z][A-Za-z0-9+.-]+)*://"
HTTP = r"(?i)^https?://"
IMAGE_EXTENSION = r"\.(?:jpe?g|jpe|jfif|pjpe?g|mpo|a?png|webp|avifs?|hei[cf]s?|hif|gif|tiff?|bmp|dib)"
# Outside HTTP a bare name before the @ is no secret: Azure puts the container there.
USERINFO = r"(?i)(https?://)[^/?#\s]*@|(://)[^/:\s]*:[^/\s]*@"
_SECRET_NAMES = (
    r"(?:x-(?:amz|goog)-[a-z0-9-]*|x-oss-(?:signature[a-z-]*|credential|date|expires|security-token)"
    r"|[a-z_.-]*(?:token|signature|secret|password|passwd|credentials?|api[_-]?key|access[_-]?key(?:[_-]?id)?)_*"
    r"|sig|sign|hmac|jwt|auth|auth[_-]?key|authorization|pwd|expires?|expiry|exp|policy|key-pair-id|keyname"
    r"|googleaccessid|hdnts|hdnea|session[_-]?id|q-(?:ak|sign-time|key-time))"
)
# Also within a URL that is another's parameter, as image proxies take them: after a second `?`, or percent-encoded.
# In a description's HTML, `&amp;` stands between parameters.
SECRET = rf"(?i)[&?](?:amp;)?{_SECRET_NAMES}=[^&]*|%(?:26|3F){_SECRET_NAMES}%3D(?:[^&%]|%[^2]|%2[^6])*"
# Short names also identify images (`key=7`, `s=200`), so these count only with a long, opaque value.
OPAQUE = r"(?i)&(?:amp;)?(?:key=[a-z0-9_-]{20,}|s=[a-f0-9]{32,})(&|$)"
# The rest of an Azure signature, dropped only beside `sig`.
SIGNATURE_PARTS = r"&(?:s[eprstvi]|sip|spr|srt|sdd|ses|scid|s[au]oid|sk(?:oid|tid|[tesv]))=[^&]*"
# In the clouds' own signed URLs these parameters only grant access. Any other secret may also say which image is meant.
CLOUD_SIGNED = r"(?i)[&?](?:x-(?:amz|goog|oss)-signature|key-pair-id|(?:aws|oss)accesskeyid|googleaccessid|keyname|sv)="
SIGNING = (
    r"(?i)&(?:x-(?:amz|goog|oss)-[a-z0-9-]*|signature|sig|sign|hmac|expires?|expiry|exp|policy|key-pair-id|keyname"
    rf"|(?:aws|oss)accesskeyid|googleaccessid|security-token)=[^&]*|{SIGNATURE_PARTS}"
)
# A password this short could be guessed from a digest of its URL.
SHORT_PASSWORD = r"(?i)(://[^/:@]*:)[^/@]{1,19}(@)|(&[a-z_.-]*(?:password|passwd|pwd)=)[^&]{1,19}(&|$)"
HAS_SECRET = "(?i)" + "|".join(pattern.removeprefix("(?i)") for pattern in (USERINFO, SECRET, OPAQUE))


def is_local(location: str) -> bool:
    return not re.match(URL, location)


def is_http(location: str) -> bool:
    return bool(re.match(HTTP, location))


def is_s3(location: str) -> bool:
    return location.startswith(("s3://", "s3a://"))


def absolute(location: str | Path) -> str:
    """The one spelling of what a user typed: paths and file:// URLs become absolute paths."""
    location = str(location)
    if location.lower().startswith("file://"):
        location = unquote(re.sub(r"(?i)^file://(localhost(?=/))?", "", location), errors="surrogateescape")
    if is_local(location):
        return posixpath.normpath(Path(location).expanduser().absolute())
    scheme, rest = location.split("://", 1)
    return f"{scheme.lower()}://{rest if is_http(location) else rest.rstrip('/')}"


def join(base: str, *names: str) -> str:
    """Append literal names to a location. An HTTP base keeps its query string."""
    if is_http(base):
        url = urlsplit(base)
        return url._replace(path="/".join([url.path.rstrip("/"), *map(quote, names)])).geturl()
    return "/".join([base.removesuffix("/"), *names]) if names else base


def public_uri(address: str) -> str:
    """The address without credentials or signature parameters, so that it survives being signed again."""
    if is_local(address):
        return address
    head, _, query = address.partition("?") if is_http(address) else (address, "", "")
    query = _public_query(query)
    return re.sub(USERINFO, r"\1\2", head) + ("?" + query if query else "")


def secrets_digest(url: str) -> str:
    """A prefix for a change token, which differs where the secrets that `public_uri` drops may name another image."""
    url = url.replace("?", "?&", 1)
    if re.search(CLOUD_SIGNED, url):
        url = re.sub(SIGNING, "", url)
    if not re.search(HAS_SECRET, url):
        return ""
    url = re.sub(SHORT_PASSWORD, r"\1\2\3\4", url)
    return hashlib.sha256(url.encode(errors="replace")).hexdigest()[:16] + "/"


def redact(text: str) -> str:
    """Take the secrets out of every URL in a text, also one whose scheme and host were left off."""
    text = re.sub(USERINFO, r"\1\2", text)
    return re.sub(r"\?([^\s\"'<>]*=[^\s\"'<>]*)", lambda found: f"?{_public_query(found[1])}".rstrip("?"), text)


def _public_query(query: str) -> str:
    query = "&" + query
    if "&sig=" in query:
        query = re.sub(SIGNATURE_PARTS, "", query)
    return re.sub(OPAQUE, r"\1", re.sub(SECRET, "", query))[1:]
