"""Exports as providers write them and spreadsheets save them."""

import io
import json

import openpyxl
import pytest

import onceward as ow
from onceward._files.export import Columns, Export

ROWS = [("007", "ch_1"), ("Zoë, Müller", "ch_2"), ("12", "003")]
CLEAN = 'Order,Receipt\n007,ch_1\n"Zoë, Müller",ch_2\n12,003\n'
ITEMS = [{"Order": order, "Receipt": receipt} for order, receipt in ROWS]


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
        if sheet["A3"].value == 7:
            sheet["A3"].number_format = "000"
    book.save(file)
    return file.getvalue()


def read(data, **columns):
    data = data.encode() if isinstance(data, str) else data
    columns = Columns(**{"key": ["Order"], "result": ["Receipt"], **columns})
    return [(row.value, *row.result) for row in Export(data, "export", columns).rows]


SAVED = {
    "clean": CLEAN,
    "with a mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "UTF-16 with tabs": "Order\tReceipt\n007\tch_1\nZoë, Müller\tch_2\n12\t003".encode("utf-16"),
    "semicolons": "sep=;\nOrder;Receipt\n007;ch_1\nZoë, Müller;ch_2\n12;003\n",
    "a title and gaps": "Payments, March\n\n" + CLEAN + ",\n\n",
    "padded": ' order , RECEIPT\n="007", ch_1\n"Zoe\u0308, Müller",ch_2\u00a0\n 12 ,003\n',
    "two joined": CLEAN.replace("12,", "Order,Receipt\n12,"),
    "xlsx": workbook([["Notes"]], [["March"], ["Order", "Receipt"], [7, "ch_1"], *ROWS[1:]]),
    "a JSON list": json.dumps([*ITEMS[:2], {"Order": 12, "Receipt": "003"}]),
    "a JSON page": json.dumps({"object": "list", "data": ITEMS, "has_more": False}, indent=2),
    "JSON lines": "\n".join(map(json.dumps, ITEMS)),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_rows(form):
    assert read(SAVED[form]) == ROWS


def test_quotes_and_line_breaks_within_cells_are_text():
    text = 'Order;Receipt\n"a\nb";"c"\n5" disk;"d ""e"""\n'

    assert read(text) == [("a\nb", "c"), ('5" disk', 'd "e"')]


def test_one_json_line_is_a_record_although_it_holds_a_list():
    assert read('{"Order": "1", "Receipt": "ch_1", "refunds": []}') == [("1", "ch_1")]


def test_keys_and_results_of_several_columns():
    page = json.dumps([{"id": "ch_1", "cents": 900, "meta": {"shop": "a:b", "order": 7}}])
    key = ["meta.shop", "meta.order"]

    assert read(page, key=key, result=["id=id", "amount=cents"]) == [
        ("a%3Ab:7", {"id": "ch_1", "amount": 900})
    ]
    assert read(page, key=key, result=["*"])[0][1] == json.loads(page)[0]
    assert read("[]") == read("Order,Receipt\n") == []


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "is empty"),
        ("Ref;Amount\n1;2\n", "no column 'Order'. It has: Ref, Amount"),
        ("Order,Receipt,Order\n1,2,3\n", "2 columns named 'Order'"),
        (CLEAN + "Smith, J,ch_4\n", "more cells on line 5"),
        (CLEAN + "10", "ends in the middle, on line 5"),
        (CLEAN + '13,"ch_4\n14,ch_5\n', "never closed, on line 5"),
        (CLEAN + '13,"ch_4\n14,ch_5\n15,"ch_6"\n16,ch_7\n', "never closed, on line 5"),
        (CLEAN + '13,"ch_', "never closed, on line 5"),
        (CLEAN + "1E+15,ch_4\n", "has rounded its long numbers"),
        *(
            (f"Order,Receipt,{name}\n1,2,declined\n", "may not have been carried out")
            for name in ("paymentStatus", "TransactionState", "status_code")
        ),
        (CLEAN + "1.23457E+15,ch_4\n", "has rounded its long numbers"),
        (json.dumps(ITEMS)[:-9], "no valid JSON"),
        ('{"a":' * 5000, "nested deeper"),
        (SAVED["xlsx"][:900], "cannot be read as xlsx"),
        (workbook([["Order"]], [["Order"]]), "on the sheets"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "Save it as one of those"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_file_that_could_be_misread_is_refused(data, cause):
    with pytest.raises(ow.Invalid, match=cause):
        read(data)
