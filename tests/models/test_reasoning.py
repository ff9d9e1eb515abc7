from thoughtbeam.models import reasoning


def test_split_separates_reasoning_from_reply():
    assert reasoning.split("<think>\nHm.\n</think>\n\nYes.") == ("Hm.", "Yes.")
    assert reasoning.split("<think>\nHm.") == ("Hm.", None)
    assert reasoning.split("Yes.") == (None, "Yes.")
    assert reasoning.split("<think>Hm.</think>Type <think>.") == ("Hm.", "Type <think>.")


def test_answer_inside_reasoning_does_not_conclude():
    assert not reasoning.detect_conclusion("so the answer is \\boxed{4}? Wait", has_reasoning=True)
    assert reasoning.detect_conclusion("so the answer is", has_reasoning=False)
    assert reasoning.detect_conclusion("\n\n**Final Answer**", has_reasoning=True)
