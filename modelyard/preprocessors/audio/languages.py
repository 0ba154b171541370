"""The languages that Whisper has a token for."""

from modelyard.errors import suggest

_TABLE = """
af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian, bg bulgarian, bn bengali,
bo tibetan, br breton, bs bosnian, ca catalan, cs czech, cy welsh, da danish, de german, el greek, en english,
es spanish, et estonian, eu basque, fa persian, fi finnish, fo faroese, fr french, gl galician, gu gujarati, ha hausa,
haw hawaiian, he hebrew, hi hindi, hr croatian, ht haitian creole, hu hungarian, hy armenian, id indonesian,
is icelandic, it italian, ja japanese, jw javanese, ka georgian, kk kazakh, km khmer, kn kannada, ko korean, la latin,
lb luxembourgish, ln lingala, lo lao, lt lithuanian, lv latvian, mg malagasy, mi maori, mk macedonian, ml malayalam,
mn mongolian, mr marathi, ms malay, mt maltese, my myanmar, ne nepali, nl dutch, nn nynorsk, no norwegian, oc occitan,
pa punjabi, pl polish, ps pashto, pt portuguese, ro romanian, ru russian, sa sanskrit, sd sindhi, si sinhala,
sk slovak, sl slovenian, sn shona, so somali, sq albanian, sr serbian, su sundanese, sv swedish, sw swahili, ta tamil,
te telugu, tg tajik, th thai, tk turkmen, tl tagalog, tr turkish, tt tatar, uk ukrainian, ur urdu, uz uzbek,
vi vietnamese, yi yiddish, yo yoruba, yue cantonese, zh chinese
"""
LANGUAGES = dict(entry.strip().split(" ", 1) for entry in _TABLE.split(","))
"""Each language's code, to its name in English."""

_OTHER_NAMES = {"burmese": "my", "castilian": "es", "flemish": "nl", "haitian": "ht", "jv": "jw", "mandarin": "zh"}
_CODES = {**_OTHER_NAMES, **{spelling: code for code, name in LANGUAGES.items() for spelling in (code, name)}}

UNSPACED = frozenset({"ja", "lo", "my", "th", "yue", "zh"})
"""Languages that are written without spaces between words."""


def code_of(language: str) -> str:
    """The code for a code, a name, a tag such as `pt-BR`, or a token such as `<|de|>`."""
    spelling = language.strip("<|> ").casefold().replace("_", "-").partition("-")[0]
    if spelling not in _CODES:
        raise ValueError(f"Whisper has no such language. {suggest(spelling, _CODES).rstrip('.')}")
    return _CODES[spelling]
