"""The page that asks a browser for the token.

Its script fetches the real page and puts that in its own place, so the token is never in an
address that the browser shows or remembers. The tab keeps it for a reload, as page/link.js does.
"""

import base64
import hashlib

_SCRIPT = """
{
  const key = `token ${new URL(".", location.href).pathname}`;
  const alert = document.querySelector("[role=alert] span");
  const enter = async (token) => {
    const reply = await fetch(`./?token=${encodeURIComponent(token)}`).catch(() => null);
    if (reply?.ok) {
      const page = await reply.text();
      document.open();
      document.write(page);
      document.close();
    } else if (reply?.status === 401) alert.textContent = "That token is wrong.";
    else alert.textContent = "The agent cannot be reached.";
  };
  document.forms[0].onsubmit = (event) => {
    event.preventDefault();
    enter(event.target.elements[0].value);
  };
  if (sessionStorage.getItem(key)) enter(sessionStorage.getItem(key));
}
"""
_FORM = """<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>kinestream</title>
<h1>kinestream</h1>
<p role="alert"><span>{words}</span>
It was set with <code>--token</code> or <code>KINESTREAM_TOKEN</code>.</p>
<form><label>Token <input type="password" required autofocus></label>
<button>Open</button></form>
<script>{script}</script>
"""
# What lets it run under the Content-Security-Policy.
SCRIPT_SOURCE = f"'sha256-{base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()}'"


def token_form(is_wrong: bool) -> tuple[str, bytes]:
    """Its content type and its body."""
    words = "That token is wrong." if is_wrong else "This agent needs its token."
    return "text/html; charset=utf-8", _FORM.format(words=words, script=_SCRIPT).encode()
