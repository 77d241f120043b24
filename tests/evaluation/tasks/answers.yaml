task: updraft_answers
tag: updraft
dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/evaluation/tasks/answers.jsonl
test_split: test
output_type: generate_until
description: "Answer in one word.\n\nQ: What is the capital of Peru?\nA: Lima\n\n"
doc_to_text: "Q: {{question}}\nA:"
doc_to_target: answer
generation_kwargs: {until: ["\n", "."], max_gen_toks: 12, do_sample: false}
filter_list:
  - name: trimmed
    filter: [function: remove_whitespace, function: take_first]
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true, ignore_case: true}
