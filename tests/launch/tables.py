"""Small CSV files, and the messages that the fixture `sorter` has learnt to sort."""

import csv


def write(name, rows):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def read(name):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def message(number):
    return f"{number} {'xxxx' if number % 2 else 'oooo'}"


def mixed(number):
    """Every other one is like nothing that the student has seen."""
    return message(number // 2) if number % 2 else f"{number} {'oxox qz'[number % 7 :]}"
