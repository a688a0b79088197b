"""Small templates that cover, between them, the constructs of published chat templates."""

VARIABLES = {
    "text": '  Größe ΟΔΟΣ it\'s "new"\n\tline two\u00a0 ',
    "data": {"b": [1, 2.5, None, True], "a": {"é": "😀\x7f\x02", "empty": {}, "none": []}, "items": 1e-7},
    "people": [
        {"name": "b", "age": 3},
        {"name": "A", "age": 3, "pet": {"kind": "cat"}},
        {"name": "a", "age": 1},
    ],
}

# Each is printed inside {{ }}.
EXPRESSIONS = r"""
1 + 2 * 3 - 4, 7 // -2, 7 % -2, -7 % 2, 7 / 2, 2 ** 3 ** 2, 2 ** -1, -2 ** 2, 7.5 // 2, -7.5 % 2, true + 1
1e16, 1e15, 0.0001, 0.00001, 1.0, -0.0, 1_000, 0x1F, 1.5e300 * 1e10, 0.1 + 0.2
1 < 2 < 2, 1 == 1.0, 'a' < 'B', [1, 2] < [1, 3], [1] == (1,), {'a': 1, 'b': 2} == {'b': 2, 'a': 1}, 2 >= 2
'' or none or 0, 'a' and 'b', not 1 == 2, 'a' if false, 'a' if 0 else 'b' if 1 else 'c', missing == missing
'ab' * 2, 2 * [1], 'a' * -1, [1] + [2], 1 ~ 'a' ~ none ~ missing ~ [1], 'a' 'b', 'a' + 1 | string
'ß' in text, 3 not in [1], 'a' in data, 1 in missing, 'b' in data.keys(), '' in ''
'\n\t\\\'\x41\u00e9\U0001F600\101', "a}}b", {'a': {'b': 1}}, (), (1,), {1: 2, true: 3}
[text, data], data.b.1, data['items'], data.b[-1], data.b[9], data.nothing, none.x, text['x']
people.1.pet.kind
text[2:7], text[::-1], text[-3:], text[4], text[5:2], text[1:20:3], data.b[1:], data.b[::-2], data.b[-9:9]
(1, 2)[:1]
text.strip(), text.lstrip(), text.rstrip(' \u00a0o'), text.strip(none), text.upper(), text.lower()
text.title()
text.split(), text.split(' '), text.split(none, 1), text.rsplit(' ', 2), text.rsplit(maxsplit=1)
''.split(','), 'aaa'.rsplit('aa')
text.splitlines(), 'a\r\n\nb\x0bc\n'.splitlines(true), 'a=b=c'.partition('='), 'a'.partition('=')
'éA b'.capitalize()
text.startswith('  G'), text.endswith(('x', ' ')), text.startswith('ö', 4), text.find('e'), text.find('e', 8)
text.rfind('e'), text.find('z'), text.index('ß'), text.count('e')
'aXbXc'.replace('X', '--'), 'aXbX'.replace('X', '', 1), 'éb'.replace('', '-'), 'ab'.removeprefix('a')
'ab'.removesuffix('b'), '-'.join(['a', 'b'])
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ' \n'.isspace()
'{} {{{}}} {x}'.format(1, [2], x='y'), '{1}{0}'.format('a', 'b')
'%s=%d%%' % ('a', 2), '%r' % 'a', '%s' | format(1)
data.get('b'), data.get('z'), data.get('z', 4), data.items() | list, data.values() | length
data.items is callable, data.b.index(none), [1, 1].count(1), data.b.append is defined
data | tojson, data | tojson(indent=2)
data | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')), text | tojson
{1: (2,), none: 1e20} | tojson(indent='\t'), [1] | tojson(indent=0)
text | trim, text | length, text | upper, text | lower, text | capitalize, "it's a-b (c" | title
'xax' | trim('x'), none | trim, missing | trim, text | reverse, text | replace('e', 3, 2)
text | indent, 'a\n\nb\n' | indent(2, true), 'a\n\nb' | indent('>', blank=true), '' | indent(first=true)
missing | default('x'), none | d('x'), '' | default('x', true), missing | default, missing | length
missing | list, missing | items | list
'42' | int, ' -4.7 ' | int, 'x' | int(7), 'ff' | int(base=16), none | int, 3.9 | int, '1e3' | float
'x' | float, 2 | float, -3 | abs, -1.5 | abs
2.5 | round, 2.675 | round(2), 2.1 | round(method='ceil'), 3 | round, [1, 2.5] | sum
people | sum(attribute='age'), [[1], [2]] | sum(start=[])
people | map(attribute='name') | join(', '), people | map(attribute='pet.kind', default='-') | list
['a'] | map('replace', 'a', 'b') | list, people | join('/', attribute='age'), none | map('upper') | list
people | selectattr('pet') | list, people | rejectattr('age', 'equalto', 3) | list
people | selectattr('pet', 'undefined') | list | length, [0, 1, 2] | select | list
[1, 2, 3] | reject('in', [2]) | list, [1, 2, 3] | select('>', 1) | first
people | sort(attribute='name'), people | sort(attribute='age', reverse=true)
['b', 'C'] | sort(case_sensitive=true), data | dictsort, {'a': 2, 'b': 1} | dictsort(by='value')
['a', 'A', 'b'] | unique | list
[3, 1, 2] | min, people | max(attribute='age'), [] | max, [] | first, 'abc' | last, data | first, data | last
[1, 2] | reverse | list, 'ab' | list, data | items | first
'yes' if [] | select else 'no', range(3) | list, range(5, 0, -2) | list, range(4)[::-1] | list, dict(a=1)
dict(data.a, x=2), dict([('a', 1)])
('<' | safe + '<"&') | string, ("'" + '>' | safe) | string ~ '', '<' | safe ~ '<', '<' | e ~ ''
3 is odd, 3 is not even, 9 is divisibleby 3, 9 is divisibleby(2), none is sameas none, 1 is sameas true
'a' is in 'abc', 'a1' is lower, 'A' is upper, 1 is eq 1, not missing is defined
strftime_now('%Y') | length, strftime_now is defined, tools, documents, bos_token, add_generation_prompt
""".strip().splitlines()

STATEMENTS = [
    # White space.
    "a\n  {% if true %}\n  b\n  {% endif %}\n  {{ 1 }}\n  {# note #}\nc\n",
    "a \n {%- if true -%} \n b \n {%+ if true +%}\n c {% endif %} {% endif %}\r\n "
    "{{- 1 -}} \r {#- x -#} d\n\n",
    " \t{% set a = 1 %} {% set b = 2 %}\n\u00a0{% set c = 3 %}x { y } %} #} {",
    "a\n  {% raw %}\n{{ b }} {% if %}\n  {% endraw %}\nc {%- raw -%} d {%- endraw -%} e",
    # Scopes.
    "{% set x = 1 %}{% for i in [1, 2] %}{{ x }}{% set x = x + i %}{{ x }}{% endfor %}{{ x }}{{ i }}",
    "{% if true %}{% set x, (y, z) = 1, 'ab' %}{% endif %}{{ x }}{{ z }}{% set t = 1, 2 %}{{ t }}",
    "{% set ns = namespace({'n': 0}, s='') %}{% for p in people %}{% set ns.n = ns.n + p.age %}{% endfor %}"
    "{{ ns.n }}{{ ns['s'] }}{{ ns.other is defined }}",
    "{% set x %} a{% set y = 1 %}{{ y }} {% endset %}[{{ x }}{{ y }}]{% set z | trim | upper %} b "
    "{% endset %}{{ z }}",
    "{% filter upper | replace('A', 'x') %}ab{% endfilter %}{% generation %}{{ 1 }}{% endgeneration %}",
    "{% for n in [0, 1, 2, 3] %}{% if n == 0 %}a{% elif n == 1 %}b{% elif n == 2 %}c{% else %}d"
    "{% endif %}{% endfor %}",
    # Loops.
    "{% for c in 'aéc' %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last, "
    "loop.length, loop.previtem, loop.nextitem, loop.cycle('x', 'y'), loop.depth] }}{% endfor %}",
    "{% for k, v in data.items() if k != 'a' %}{{ k }}{{ loop.last }}{% for j in k %}{{ loop.index }}"
    "{% endfor %}"
    "{{ loop.index }}{% endfor %}{% for x in missing %}a{% else %}b{% endfor %}",
    "{% for n in range(9) %}{% if n is odd %}{% continue %}{% endif %}{% if n > 4 %}{% break %}"
    "{% endif %}{{ n }}"
    "{% endfor %}{% for n in [1] %}{% break %}{% else %}else{% endfor %}",
    "{% set ns = namespace(found=false) %}{% for n in [1, 2, 3] if not ns.found %}{{ n }}"
    "{% set ns.found = n == 2 %}{% endfor %}",
    "{% set odd = [1, 2, 3] | select('odd') %}{{ odd | first }}{{ odd | list }}{{ odd | list }}",
    # Macros.
    "{% macro f(a, b=a + 1, c=none) %}{{ [a, b, c, late] }}{% endmacro %}{% set late = 1 %}{{ f(1) }}"
    "{{ f(1, c=2) | length }}",
    "{% macro depth(v) %}{% if v is mapping %}({% for k in v %}{{ depth(v[k]) }}{% endfor %})"
    "{% endif %}{% endmacro %}"
    "{{ depth(data) }}{{ depth() }}{% macro g() %}{{ n }}{% endmacro %}{% for n in [1] %}{{ g() }}"
    "{% endfor %}",
    "{% macro box(tag) %}<{{ tag }}>{{ caller(2) }}{% endmacro %}{% call(n) box('b') %}{{ n * 2 }}"
    "{% endcall %}",
    "{% for v in [missing, none, true, 1, 1.5, 'a', [], (), {}, data.keys(), range(1), [] | select, range] %}"
    "{{ [v is defined, v is none, v is boolean, v is true, v is false, v is integer, v is float, "
    "v is number, "
    "v is string, v is mapping, v is iterable, v is sequence, v is callable, not v] }}{% endfor %}",
]

# jinja2 raises on each of these too. The second item is part of our message.
ERRORS = [
    ("{{ raise_exception('Roles must\\nalternate') }}", "Roles must alternate"),
    ("\n\n{{ missing.x }}", "line 3: 'missing' is undefined"),
    ("{{ 'a' + data.nothing }}", "'nothing' is undefined"),
    ("{{ 'a' + 1 }}", "expected a string"),
    ("{{ 'a' + none }}", "not None"),
    ("{{ 1 // 0 }}", "division by zero"),
    ("{{ 1 in 'a' }}", "expected a string"),
    ("{{ none | length }}", "length"),
    ("{{ [1] | select | length }}", "generator"),
    ("{{ missing | tojson }}", "undefined"),
    ("{{ data | tojson(colour=1) }}", "colour"),
    ("{{ data.b.append(1) }}", "append"),
    ("{{ range(200000) | length }}", "range"),
    ("{% for x in none %}{% endfor %}", "iterable"),
    ("{% set a, b = [1] %}", "unpack"),
    ("{% set data.x = 1 %}", "namespace"),
    ("{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}", "arguments"),
    ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested too deeply"),
    ("{{ 1 | shout }}", "shout"),
    ("{{ 1 is loud }}", "loud"),
    ("{% include 'other' %}", "include"),
    ("{% if true %}", "'endif' is missing"),
    ("{% for x in [] %}{% endif %}", "endif"),
    ("{% break %}", "outside a loop"),
    ("a\n{{ 1 + }}", "line 2"),
    ("{{ 'a }}", "not closed"),
    ("{# a", "not closed"),
]
