"""Pages shrink while rows are large, and grow again."""

from broker.page_size import PageSize


def test_a_page_has_about_its_size_and_between_one_row_and_the_most():
    page, sizes = PageSize(500, 1024**2), []
    for rows, size in [(10, 320 * 1024), (0, 0), (1, 5 * 1024**2), (1, 0), (400, 40_000)]:
        page.learn(rows, size)
        sizes.append(page.rows)
    assert sizes == [32, 32, 1, 500, 500]
