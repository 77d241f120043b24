"""The language, against jinja2 as transformers sets it up: the same text, or both raise."""

import datetime
import itertools
import random
import struct
import sys
import unicodedata
import warnings

import pytest
from templating import RAISES, ask, outcome, outcome_of
from transformers.utils.chat_template_utils import _compile_jinja_template

VARIABLES = {
    "word": "héllo wörld 😀",
    "padded": " \u3000\t a  b\nc \x1c",
    "numbers": [3, 1, 2],
    "names": ["b", "A", "a", "B"],
    "empty": [],
    "nothing": None,
    "schema": {"type": "object", "items": {"a": 1.0, "B": [True, None]}, "pop": 2, "é": '"\\\n\x00\x7f'},
    "people": [
        {"name": "Cy", "age": 30, "home": {"city": "Oslo"}},
        {"name": "al", "age": 25, "home": {"city": "Lima"}, "pet": "cat"},
        {"name": "Bo", "age": 30, "home": {"city": "Agra"}},
    ],
    "tree": [{"id": 1, "sub": [{"id": 2, "sub": [{"id": 3}]}, {"id": 4}]}, {"id": 5}],
    "code": "{{ 1 + 1 }}{% raw %}{0}%s",
}


def reference(source, variables):
    with warnings.catch_warnings(action="ignore"):
        return _compile_jinja_template(source).render(variables)


def compare(sources, variables=VARIABLES):
    """Returns the outcomes, having checked them."""
    sources = list(sources)
    replies = ask([{"source": source, "variables": variables} for source in sources])
    wanted = [outcome_of(reference, source, variables) for source in sources]
    wrong = [row for row in zip(sources, replies, wanted, strict=True) if outcome(row[1]) != row[2]]
    assert not wrong, f"{len(wrong)} differ:\n" + "\n".join(repr(row)[:400] for row in wrong[:40])
    return wanted


def check_rendered(sources, variables=VARIABLES):
    sources = list(sources)
    assert [
        s for s, result in zip(sources, compare(sources, variables), strict=True) if result == RAISES
    ] == []


def printed(block):
    """Each of the expressions, which are parted by lines and semicolons, as a template."""
    return ["{{ " + part.strip() + " }}" for line in block.strip().splitlines() for part in line.split(" ; ")]


OPERATIONS = r"""
    1_000 ; 0x1F + 0o17 + 0b11 + 00 ; 1e3 ; 1_0.5E-1_0 ; 1e16 ; 1e15 ; 0.0001 ; 0.00001 ; -0.0
    0.1 + 0.2 ; 'a' "b" 'c' ; '\n\t\\\'\"\x41\u00e9\U0001F600\101\0\q\é' ; '}} %} #}' ; {'a': {'b': 1}}
    {1: 2, 1.0: 3,} ; [True, false, None, none] ; () ; (1,) ; (1, (2)) ; 1, 2 ; [1,] ; [missing]
    ["it's", 'a"\'', '\xa0é\u200b'] ; 2 + 3 * 4 ; 2 ** 3 ** 2 ; -2 ** 2 ; 2 ** -1 ; - - 1 ; +true
    1 ~ 2 * 3 ; 10 - 2 - 3 ; -numbers[0] | abs ; 1 < 2 < 3 ; 1 < 3 < 2 ; not 1 == 2 ; not not 1
    1 not in numbers ; 0 or '' or [] ; 1 and 'b' ; 0 and missing.x ; 1 if empty
    1 if empty else 2 if nothing else 3 ; (1 if empty) is defined ; 9007199254740993 > 2.0 ** 53
    'ab' * 2 ; 2 * [1, 2] ; (1,) * -1 ; [1] + [2] ; (1,) + (2,) ; none ~ missing ~ [1]
    [1, 2] < [1, 3] ; {'a': 1, 'b': 2} == {'b': 2, 'a': 1} ; schema.keys() == schema.keys()
    range(3) == range(0, 3) ; code
"""


def test_literals_and_operators():
    check_rendered(printed(OPERATIONS))


ACCESSES = """
    word[1] ; word[-1] ; word[99] is defined ; numbers.0 ; tree.0.sub.1.id ; numbers[true]
    numbers['x'] ; schema.type ; schema['items'] ; schema.items is callable ; schema.pop is defined
    schema['pop'] ; people[0]['items'] is defined ; word.title is defined ; word.text is defined
    nothing.x ; schema[[]] ; numbers.append is defined ; {(1, 2): 3}[1, 2] ; namespace(a=1)['a']
    namespace({'a': 1}, b=[2]) ; dict(a=1) ; dict([(1, 2)], **{'b': 3}) ; range(*numbers)
    range(5)[::-2] ; range(9, 0, -4) | list
"""


def test_attributes_items_and_slices():
    check_rendered(printed(ACCESSES))
    bounds = ["", "0", "2", "-1", "-3", "99", "-99"]
    check_rendered(
        f"{{{{ [word[{a}:{b}:{c}], names[{a}:{b}:{c}], range(1, 9, 2)[{a}:{b}:{c}]] }}}}"
        for a, b, c in itertools.product(bounds, bounds, ["", "2", "-1", "-3"])
    )


FILTERS = r"""
    schema | tojson ; schema | tojson(indent=2) ; schema | tojson(ensure_ascii=true)
    word | tojson(true) ; schema | tojson(separators=(',', ':'), sort_keys=true)
    [[], {}, (1,)] | tojson(indent='\t') ; {1: 1, 1.5: 2, none: 3, false: 4} | tojson(indent=0)
    ['inf' | float, 'nan' | float] | tojson ; missing | default('x') ; '' | d('x')
    '' | default('x', true) ; nothing | default(boolean=true) ; padded | trim ; word | trim('h😀 ')
    word | replace('l', 1, 2) ; word | replace('', '-') ; word | center(20)
    "they're 3rd-rate (SO) ßx" | title ; padded | indent ; 'a\n\nb\n' | indent('> ', true, true)
    word | truncate(9, leeway=0) ; word | truncate(9, true, '~', 0) ; word | truncate(12)
    padded | wordcount ; '<a>' + '<b>' | safe ; '<a>' | safe + "'&" ; '<' ~ '<' | safe ; '<' | e | e
    '<' | safe | forceescape ; ('<%s>' | safe) % '&' ; ('<{}>' | safe).format('&')
    (', ' | safe).join('<>') ; ['<' | safe | trim] ; ' 4_2 ' | int ; '4.9' | int ; 'x' | int(7)
    '0x1f' | int(base=16) ; '0b11' | int(0, 2) ; '0o17' | int(0, 0) ; '1e2' | float ; 2.5 | round
    2.675 | round(2) ; 1250 | round(-2) ; 2.11 | round(1, 'ceil') ; 2.9 | round(method='floor')
    people | map(attribute='home.city') | join('/') ; people | map(attribute='pet', default='-') | list
    names | map('replace', 'a', 'x') | list ; people | join(',', attribute='name')
    [[1], [2]] | join(d=0, attribute=0) ; people | selectattr('pet') | list
    people | rejectattr('age', 'eq', 30) | first ; numbers | select('odd') | list
    numbers | reject('in', [1]) | list ; [0, 1, ''] | select | list ; nothing | selectattr('a') | list
    people | sort(attribute='age,name') ; people | sort(true, attribute='age')
    names | sort(case_sensitive=true) ; schema['items'] | dictsort
    {'a': 2, 'b': 1} | dictsort(by='value') ; schema | dictsort(true, reverse=true)
    names | unique | list ; people | unique(attribute='age') | list ; people | max(attribute='age')
    names | min ; people | sum('age', 1) ; [[1], [2]] | sum(start=[]) ; numbers | batch(2) | list
    numbers | batch(2, 0) | list ; 'yes' if empty | select else 'no'
    (range(40) | list + range(50) | list) | unique | list | length
"""


def test_filters():
    check_rendered(printed(FILTERS))


TESTS_AND_METHODS = r"""
    6 is divisibleby 3 ; 6 is not divisibleby(4) ; 1 is in numbers ; 1 is lt 2 and 2 is ge 2
    1 is ne 1 or 2 is gt 1 ; nothing is sameas none ; 0 is sameas false ; numbers is sameas numbers
    'trim' is filter ; 'trim' is test ; padded.split() ; padded.split(none, 1)
    padded.rsplit(maxsplit=1) ; word.split('l') ; word.rsplit('l', 2) ; ''.split() ; ''.split(',')
    'aaa'.rsplit('aa') ; padded.lstrip() ; padded.rstrip() ; word.strip('😀hé')
    'a\r\nb\x85\n'.splitlines() ; 'a\rb'.splitlines(true) ; word.partition('l') ; word.rpartition('l')
    word.partition('z') ; word.rpartition('z') ; word.removeprefix('hé') ; word.removesuffix('x')
    '-'.join(names) ; word.startswith(('x', 'hé')) ; word.startswith('l', 2) ; word.endswith('o', 0, 5)
    word.startswith('', 99) ; word.find('ö') ; word.rfind('l') ; word.find('l', -4) ; word.find('z')
    word.index('w') ; word.rindex('', 2, 4) ; word.count('l') ; word.count('')
    word.replace('l', '', 1) ; 'a'.center(4, 'é') ; 'ab'.center(5) ; 'a'.ljust(3) ; 'a'.rjust(3, '.')
    '-1'.zfill(4) ; "they're ǆ ΟΔΟΣ Σ".title() ; 'ΟΔΟΣ. ΑΣΑ İ'.lower() ; 'ßa B'.capitalize()
    ['12'.isdigit(), 'é'.isalpha(), 'a 1'.isalnum(), ' '.isspace()]
    [''.isascii(), 'a1'.islower(), ''.isupper()]
    names.count('a') ; names.index('a') ; (1, 2, 1).index(1, 1) ; names.copy() ; schema.get('x')
    schema.get('x', 1) ; people[0].items() ; people[0].keys() ; people[0].values()
    people[0].keys() | list ; 30 in people[0].values()
"""


def test_tests_and_methods():
    check_rendered(printed(TESTS_AND_METHODS))


FORMATS = """
    '%s %r %5s|%-5s|%.2s %%' % (names, 'é', 'é', 1, word)
    '%d %03d %+i % d %x %X %o %.3d' % (1.9, -2, 3, 4, 255, 255, 8, 5)
    '%f %.1f %8.2e %g %G' % (1, 0.25, 1234.5, 1e-5, 1e20) ; '%(a)s' % {'a': 1} ; '%s' % names
    '%s' % code ; '%s-%s' | format(1, 2) ; '%(a)s' | format(a=1) ; '{} {} {{}}'.format(1, none)
    '{1}{0}{a!r}'.format(1, 2, a='b')
    '{:>4}|{:é^6}|{:<3}|{:.2}|{:05}'.format('a', 'b', 1, word, -1.5)
    '{:+.2f} {:x} {:=5d}'.format(1, 255, -3) ; '{0[0].name} {p[age]}'.format(people, p=people[0])
    '{}'.format(code) ; '{}'.format(missing)
"""


def test_formats():
    check_rendered(printed(FORMATS))


# One template a line. An indented line continues the one before.
STATEMENTS = """
{% if empty %}a{% elif nothing %}b{% elif word %}c{% else %}d{% endif %}{% if 0: %}e{% else: %}f{% endif %}
{% for n in names %}
    {{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last] }}{% endfor %}
{% for n in numbers %}
    {{ [loop.previtem, loop.nextitem, loop.length, loop | length, loop.cycle(1, 2)] }}{% endfor %}
{% for n in names | sort %}{{ loop.changed(n | lower) }}{% endfor %}
{% for n in numbers if n > 1 %}{{ [n, loop.index, loop.last, loop.length] }}{% endfor %}
{% set ns = namespace(on=true) %}{% for n in numbers if ns.on %}{{ n }}{% set ns.on = false %}{% endfor %}
{% set ns = namespace(on=true) %}{% for n in numbers if ns.on %}{{ loop.last }}
    {% set ns.on = false %}{% endfor %}
{% for n in empty %}a{% else %}b{% endfor %}{% for n in missing %}a{% else %}b{% endfor %}
{% for n in numbers %}{% break %}{% else %}else{% endfor %}
{% for n in range(9) %}{% if n == 1 %}{% continue %}{% elif n == 3 %}{% break %}{% endif %}{{ n }}{% endfor %}
{% for a in numbers %}{% for b in empty %}{% else %}{{ loop.index }}{% break %}{% endfor %}x{% endfor %}
{% for n in numbers %}a{% set x %}b{% continue %}{% endset %}c{% endfor %}
{% for k, (a, b) in [(1, 'xé')] %}{{ k ~ b ~ a }}{% endfor %}{% for k in schema %}{{ k }}{% endfor %}
{% for c in word %}{{ c }}.{% endfor %}{% for n in 1, 2 %}{{ n }}{% endfor %}
{% for n in tree recursive %}{{ n.id }}@{{ loop.depth }}{{ loop.depth0 }}({{ loop(n.sub) }}){% endfor %}
{% set x = 1 %}{% for n in numbers %}{{ x }}{% set x = x + n %}{{ x }}{% endfor %}{{ x }}{{ n }}
{% for n in numbers %}{% if loop.first %}{% set y = 1 %}{% endif %}{{ y }}.{% endfor %}
{% if word %}{% set word = word[:2] %}{% endif %}{{ word }}{% set a, b = 1, 2 %}{% set a, b = b, a %}{{ a }}
{% set ns = namespace() %}{% set ns.a, ns.b = 'xy' %}{% set ns.c %}{{ ns.a }}!{% endset %}{{ ns }}
{% set x | trim | upper %} {% set y = 1 %}a {% endset %}{{ x }}{{ y }}
{% filter replace('a', 'b') | upper %}a{{ word }}{% endfilter %}
{% with word = 1, b = word %}{{ word }}{{ b }}{% set c = 1 %}{% endwith %}{{ word }}{{ c }}
{% for n in numbers %}{% generation %}{{ n }}{% set x = 1 %}{% endgeneration %}{{ x }}{% endfor %}
{% macro m(a, b=2, c=a) %}{{ [a, b, c] }}
    {% endmacro %}{{ m() }}{{ m(1) }}{{ m(1, c=3) }}{{ m(missing, missing) }}
{% macro m(a) %}{{ varargs }}{{ kwargs }}
    {% endmacro %}{{ m() }}{{ m(1, 2, z=3) }}{{ m(*numbers, **{'b': 1}) }}
{% macro m() %}{{ late }}{{ n }}{% set late = 2 %}{% endmacro %}{% set late = 1 %}
    {% for n in [1] %}{{ m() }}{% endfor %}
{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(100) | length }}
{% macro m(ns) %}{% set ns.x = ns.x + [1] %}{% endmacro %}
    {% set o = namespace(x=[]) %}{{ m(o) }}{{ m(o) }}{{ o.x }}
{% macro m(a) %}<{{ caller(a, 2) }}>{% endmacro %}{% call(x, y) m(1) %}{{ x }}{{ y }}{{ word }}{% endcall %}
{% macro m() %}{{ caller is defined }}{% endmacro %}{{ m() }}{% call m() %}{% endcall %}
{% set g = numbers | select %}{{ g | first }}{{ 1 in g }}{{ g | list }}{{ g | list }}
{% set a = word + '1' %}{% set b = a + '2' %}
    {% set c = a + '3' %}{{ [a, b, c, '4' + a, '5' + a, b[:-1] + '6', b] }}
{% set a = numbers + [4] %}{% set b = a + [5] %}{{ [a + [6], b, [7] + a, [8] + a[1:], a] }}
{% set ns = namespace() %}{% for n in names %}{% macro m() %}{{ n }}{% endmacro %}
    {% set ns.x = m() ~ n %}{% endfor %}{{ ns }}
{% if false %}{{ word | nonesuch }}{{ word is nonesuch }}{% endif %}{{ word | nonesuch if false }}
{% raw %}{{ a }}{% if %}{% endraw %}{# {{ b }} #}{ { %} }}{% set é = 1 %}{{ é }}
"""


def test_statements():
    check_rendered(STATEMENTS.replace("\n    ", "").strip().splitlines())


def test_white_space_control():
    spaces = ["", " ", "\n", " \t", "\n  ", "  \n", "\r\n", "\r", "\n\n", "a", "a ", "\u3000", "\x0c"]
    tags = [
        "{{< 1 >}}",
        "{#< c >#}",
        "{%< set x = 1 >%}",
        "{%< raw %} \n {%< endraw >%}",
        "{% raw -%}\n a{% endraw %}",
    ]
    generator = random.Random(1)

    def piece():
        tag = generator.choice(tags)
        tag = tag.replace("<", generator.choice(["", "", "-", "+"]))
        tag = tag.replace(">", generator.choice(["", "-"] if tag.endswith("}}") else ["", "", "-", "+"]))
        return generator.choice(spaces) + tag + generator.choice(spaces)

    check_rendered([piece() + piece() + piece() for _ in range(400)], {})


VALUES = [
    "missing",
    "nothing",
    "true",
    "0",
    "7",
    "-2",
    "2.5",
    "''",
    "word",
    "empty",
    "numbers",
    "(1, 'a')",
    "schema",
]
VALUES += ["schema.keys()", "range(2)"]


def compare_on_values(expressions, arity):
    """Tries each expression of `a` and `b` on every combination of VALUES."""
    rows = list(itertools.product(range(len(VALUES)), repeat=arity))
    # Python treats two views of keys as sets. We do not, as docs/chat-templates.md says.
    rows = [row for row in rows if [VALUES[i] for i in row] != ["schema.keys()"] * 2]
    prelude = "{% set values = [" + ", ".join(VALUES) + "] %}{% set a, b = values[row[0]], values[row[-1]] %}"
    cases = [(prelude + "{{ [" + e + "] }}", VARIABLES | {"row": row}) for e in expressions for row in rows]
    replies = ask([{"source": source, "variables": variables} for source, variables in cases])
    wrong = [
        (source.removeprefix(prelude), [VALUES[i] for i in variables["row"]], reply, wanted)
        for (source, variables), reply in zip(cases, replies, strict=True)
        if outcome(reply) != (wanted := outcome_of(reference, source, variables))
    ]
    assert not wrong, f"{len(wrong)} differ:\n" + "\n".join(repr(row)[:300] for row in wrong[:60])


def test_every_operator_on_every_pair_of_kinds():
    operators = ["+", "*", "/", "//", "%", "~", "==", "!=", "<", ">=", "in", "and", "or"]
    compare_on_values([f"a {operator} b" for operator in operators] + ["a[b] is defined", "a[b:]"], 2)


def test_every_filter_and_test_on_every_kind():
    filters = """length list first last join sum sort min max dictsort string safe escape tojson trim
        lower upper capitalize title center truncate wordcount int float abs round default(1)
        default(1,true) replace(1,2) reverse|list items|list unique|list select|list
        map('string')|list batch(2)|list select|length"""
    tests = """defined undefined none boolean integer float number string mapping sequence iterable
        callable true false odd even lower upper escaped"""
    expressions = [f"a | {name}" for name in filters.split()] + [f"a is {name}" for name in tests.split()]
    compare_on_values(
        [*expressions, "-a", "not a", "a.x", "a()", "a - 1", "a ** 2", "{a: 1}", "word.strip(a)"], 1
    )


def test_floats_print_as_in_python():
    generator = random.Random(2)
    reals = [struct.unpack("d", generator.randbytes(8))[0] for _ in range(2000)]
    reals = [real for real in reals if abs(real) < float("inf")] + [
        2.0**power for power in range(-1074, 1024)
    ]
    reals += [
        round(generator.uniform(-10, 10), 3) * 10.0**power for power in range(-8, 24) for _ in range(20)
    ]
    check_rendered(["{{ reals }}", "{{ reals | tojson }}"], {"reals": reals})


def test_every_character_changes_case_and_prints_as_in_python():
    known = [
        chr(code) for code in range(sys.maxunicode + 1) if unicodedata.category(chr(code)) not in ("Cn", "Cs")
    ]
    characters = [
        c for i, c in enumerate(known) if unicodedata.category(c) not in ("Lo", "Co") or i % 50 == 0
    ]
    source = """{% for c in characters %}
        {{- [c.upper(), c.lower(), c.title(), c.isspace()] }} {{ c | tojson(true) }}
    {% endfor %}"""
    variables = {"characters": characters}
    [reply] = ask([{"source": source, "variables": variables}])
    rows = zip(reply["text"].split("\n"), reference(source, variables).split("\n"), strict=True)
    assert [row for row in rows if row[0] != row[1]] == []


def test_strftime_now_gives_the_date():
    layout = "%d %b %Y, %A %B %-d %% é%z"
    before = datetime.datetime.now().strftime(layout)
    [reply] = ask([{"source": "{{ strftime_now(layout) }}", "variables": {"layout": layout}}])
    assert reply["text"] in (before, datetime.datetime.now().strftime(layout))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a\n\n{{ 1 + }}", "line 3: expected an expression, not '}}'"),
        ("a\r\n{{ (1,\r\n 2 }}", "line 3: expected ')'"),
        ("\n{{ 'a }}\n\n", "line 2: the string has no closing quote"),
        ("\n{% if a %}\nb\n", "line 2: the block has no 'endif'"),
        ("{% for a in b %}\n{% endif %}", "line 2: unknown tag 'endif' before 'endfor'"),
        ("\n{# a", "line 2: the comment has no closing"),
        ("{% raw %} a", "'raw' has no 'endraw'"),
        ("{{ a ? b }}", "unexpected character '?'"),
        ("{{ '\\x4' }}", "needs 2 hexadecimal digits"),
        ("{{ 01 }}", "expected '}}', not a number"),
        ("{% set 1 = 2 %}", "only names can be assigned to"),
        ("{% break %}", "'break' is outside a loop"),
        ("{% for a in [] %}{% macro m() %}{% continue %}{% endmacro %}{% endfor %}", "outside a loop"),
        ("{% macro m(a=1, b) %}{% endmacro %}", "'b' needs a default"),
        ("{{ range(a=1, 2) }}", "positional arguments must come first"),
        ("{% include 'a' %}", "unknown tag 'include'"),
        (
            "{% for a in [] %}\n{{ a | from_json }}{% endfor %}",
            "line 2: there is no filter named 'from_json'",
        ),
        ("{% if false %}{% for a in [] %}{{ a is odder }}{% endfor %}{% endif %}", "no test named 'odder'"),
        ("{% if true %}\n\n{{ 1 | nonesuch }}{% endif %}", "line 3: there is no filter named 'nonesuch'"),
        ("{{ numbers | map('nonesuch') | list }}", "no filter named 'nonesuch'"),
        ("\n{{ schema.gone.deeper }}", "line 2: 'gone' is undefined"),
        ("{{ word + numbers }}", "cannot apply '+' to str and list"),
        ("{{ numbers.append(1) }}", "'append' is not allowed"),
        ("{% set schema.a = 1 %}", "expected a namespace"),
        ("{{ namespace(_a=1) }}", "cannot hold '_a'"),
        ("{% set a, b = numbers %}", "cannot unpack 3 values into 2 names"),
        ("{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}", "macro 'm' takes at most 1"),
        ("{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}", "takes no further argument 'a'"),
        ("{{ word | trim(what=1) }}", "'trim' takes no further argument 'what'"),
        ("{{ word | replace('a') }}", "needs the argument 'new'"),
        ("{{ '%s %s' % 1 }}", "needs more than 1"),
        ("{{ '{'.format(1) }}", "malformed"),
        ("{{ range(100001) }}", "at most 100000"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "levels deep"),
        ("\n{{ raise_exception('Rôles must %s alternate') }}", "Rôles must %s alternate"),
    ],
)
def test_errors_name_the_cause(source, message):
    assert outcome_of(reference, source, VARIABLES) == RAISES
    [reply] = ask([{"source": source, "variables": VARIABLES}])
    assert message in reply["error"]
