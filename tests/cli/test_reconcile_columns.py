"""The columns that are offered for an export, before anybody has named one."""

import io

import openpyxl
import pytest

from onceward._files import table


@pytest.mark.parametrize(
    "text",
    [
        "Order,Amount\n1,2\n",
        "Payments, March\n\nOrder;Amount\n1;2,50\n2;1,50\n3;1,00\n",
        "Order\tAmount\n1\ta, b, c\n",
        ",Order,Amount\n0,1,2\n",
        "Payments,\nOrder,Amount\n1,\n",
        '{"data": [{"Order": 1}, {"Amount": 2}]}',
    ],
)
def test_the_header_is_found_without_the_name_of_a_column(text):
    assert table.columns(text.encode(), "export") == ["Order", "Amount"]


def test_a_workbook_offers_the_columns_of_each_sheet():
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in (["Payments"], ["Order", "Amount"], ["007", 2]):
        book.active.append(row)
    book.create_sheet().append(["Note"])
    book.save(file)

    assert table.columns(file.getvalue(), "export") == ["Order", "Amount", "Note"]
