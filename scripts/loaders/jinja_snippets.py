"""A use of each filter, test, method, operator and statement of Jinja, in the forms that templates give them."""

TEXT, LIST, OBJECT, RECORDS = "'a b'", "[2, 1]", "{'a': 1}", "[{'a': 1}]"
# By the value that they are applied to. Each has its plainest form first.
FILTERS = {
    TEXT: """capitalize; center; center(9); count; d; default; default('x'); default('x', true)
        e; escape; forceescape; indent; indent(2); indent(2, true); indent(width=2); indent(first=true); length; lower
        indent(blank=true); replace('a', 'c'); replace('a', 'c', 1); safe; string; striptags; title; trim; trim('a')
        default('x', boolean=true); truncate; truncate(9); upper; urlencode; urlize; wordcount; wordwrap; wordwrap(9)
        pprint""",
    "'%s'": "format('a')",
    "'1'": "int; int(0); float; float(0)",
    "1.5": "abs; round; round(1); filesizeformat",
    LIST: """batch(1); first; join; join(','); last; list; max; min; random; reject('odd'); reject('eq', 1); reverse
        select; reject; select('odd'); select('eq', 1); slice(1); sort; sort(true); sort(reverse=true); sum; unique
        map('string'); map('default', 1); map('replace', '1', '2')""",
    RECORDS: """groupby('a'); join(',', attribute='a'); map(attribute='a'); map(attribute='b', default=1)
        rejectattr('a'); rejectattr('a', 'odd'); rejectattr('a', 'eq', 1); selectattr('a'); selectattr('a', 'odd')
        selectattr('a', 'eq', 1); sort(attribute='a'); sum(attribute='a'); unique(attribute='a')""",
    OBJECT: """attr('a'); dictsort; dictsort(true); dictsort(by='value'); dictsort(reverse=true); items; tojson
        tojson(indent=2); tojson(ensure_ascii=true); tojson(separators=(',', ':')); tojson(sort_keys=true); xmlattr""",
}
METHODS = {
    TEXT: """capitalize(); casefold(); center(9); count('a'); encode(); endswith('a'); expandtabs(); find('a'); format()
        format(1); index('a'); isalnum(); isalpha(); isascii(); isdecimal(); isdigit(); islower(); isnumeric()
        isspace(); istitle(); isupper(); join(['a']); ljust(9); lower(); lstrip(); lstrip('a'); partition('a')
        removeprefix('a'); removesuffix('a'); replace('a', 'c'); replace('a', 'c', 1); rfind('a'); rindex('a'); rjust(9)
        rpartition('a'); rsplit(); rsplit('a'); rsplit('a', 1); rstrip(); rstrip('a'); split(); split('a')
        split('a', 1); splitlines(); startswith('a'); strip(); strip('a'); swapcase(); title(); upper(); zfill(9)""",
    OBJECT: "copy(); get('a'); get('b', 1); items(); keys(); values()",
}
TESTS = {
    "1": """boolean; callable; defined; divisibleby(1); eq(1); equalto(1); escaped; even; false; float; ge(1); gt(1)
        greaterthan(1); in([1]); integer; iterable; le(1); lessthan(1); lt(1); mapping; ne(1); none; number; odd
        sameas(1); sequence; string; true; undefined""",
    "'abs'": "filter; test; lower; upper",
}
STATEMENTS = [
    "{% set x = 1 %}",
    "{% set x %}a{% endset %}",
    "{% if true %}a{% endif %}",
    "{% for x in [1] %}{% continue %}{% endfor %}",
    "{% for x in [1] %}{% break %}{% endfor %}",
    "{% for x in [1] %}{{ loop.cycle(1, 2) }}{% endfor %}",
    "{% for x in [1] %}{{ loop.changed(x) }}{% endfor %}",
    "{% for x in [[]] recursive %}{{ loop(x) }}{% endfor %}",
    "{% macro f(x=1) %}a{% endmacro %}{{ f() }}",
    "{% macro f() %}{{ caller() }}{% endmacro %}{% call f() %}a{% endcall %}",
    "{% filter upper %}a{% endfilter %}",
    "{% with x = 1 %}a{% endwith %}",
    "{% block x %}a{% endblock %}",
]


def applied(table, joint):
    for value, uses in table.items():
        for use in uses.replace("\n", ";").split(";"):
            yield f"{{% set x = {value} %}}{{% set y = x{joint}{use.strip()} %}}"


SNIPPETS = [
    *applied(FILTERS, " | "),
    *applied(METHODS, "."),
    *applied(TESTS, " is "),
    *(f"{{{{ 3 {operator} 2 }}}}" for operator in ("+", "-", "*", "/", "//", "%", "**", "and", "or")),
    *STATEMENTS,
]
