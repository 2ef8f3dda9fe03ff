"""Figures as Markdown."""


def table(title, headings, rows):
    print(f"\n### {title}\n\n| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def cell(times):
    return f"{figure(times['median'])} ({figure(times['least'])}-{figure(times['most'])})"
